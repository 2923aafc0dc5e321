import os

import pytest

from megatron.config.errors import UserError
from megatron.data.outputs import (
    STAGING,
    publish_file,
    publish_files,
    publish_folder,
    refuse_early,
)


def contents(folder):
    return {str(p.relative_to(folder)): p.is_dir() or p.read_text() for p in folder.rglob("*")}


def write(path, text, overwrite=False):
    with publish_file(path, overwrite=overwrite) as draft:
        draft.write_text(text)


def fill(folder, files, overwrite=False):
    with publish_folder(folder, overwrite=overwrite, last="config", replaces=["*.w"]) as draft:
        for name, text in files.items():
            (draft / name).write_text(text)


def test_a_different_file_is_replaced_only_on_request(tmp_path):
    path = tmp_path / "out"
    path.touch()
    write(path, "one")
    before = path.stat()
    write(path, "one")
    assert path.stat().st_ino == before.st_ino
    with pytest.raises(UserError, match="--overwrite"):
        write(path, "two")
    assert contents(tmp_path) == {"out": "one"}
    write(path, "two", overwrite=True)
    assert contents(tmp_path) == {"out": "two"}


def test_a_failure_changes_nothing(tmp_path):
    write(tmp_path / "out", "one")
    with pytest.raises(KeyError), publish_file(tmp_path / "out", overwrite=True) as draft:
        draft.write_text("half")
        raise KeyError
    assert contents(tmp_path) == {"out": "one"}


def test_files_that_belong_together_are_kept_together(tmp_path):
    (tmp_path / "b").write_text("old")
    paths = [tmp_path / name for name in "abc"]
    with pytest.raises(UserError, match="/b "), publish_files(paths, overwrite=False) as drafts:
        for draft in drafts:
            draft.write_text("new")
    assert contents(tmp_path) == {"b": "old"}


def test_links_and_pipes_are_written_through(tmp_path):
    (tmp_path / "link").symlink_to("real")
    write(tmp_path / "link", "one")
    assert (tmp_path / "real").read_text() == "one"
    reader, writer = os.pipe()
    write(tmp_path / f"/dev/fd/{writer}", "two")
    assert os.read(reader, 9) == b"two"
    os.close(reader)
    os.close(writer)


def test_a_second_job_is_refused_and_a_killed_one_is_cleared(tmp_path):
    (tmp_path / f"out{STAGING}/draft").mkdir(parents=True)
    (tmp_path / f"out{STAGING}/draft/left").touch()
    with publish_folder(tmp_path / "out", overwrite=False, last="config") as draft:
        (draft / "config").write_text("one")
        with pytest.raises(UserError, match="another job"):
            fill(tmp_path / "out", {"config": "two"})
    assert contents(tmp_path) == {"out": True, "out/config": "one"}


def test_overwriting_a_folder_removes_only_the_old_result(tmp_path):
    first = {"config": "1", "a.w": "a", "b.w": "b"}
    fill(tmp_path, first)
    (tmp_path / "notes").write_text("mine")
    fill(tmp_path, first)
    for other in {**first, "a.w": "x"}, {"config": "1", "a.w": "a"}:
        with pytest.raises(UserError, match="--overwrite"):
            fill(tmp_path, other)
    assert contents(tmp_path) == {**first, "notes": "mine"}
    fill(tmp_path, {"config": "2", "c.w": "c"}, overwrite=True)
    assert contents(tmp_path) == {"config": "2", "c.w": "c", "notes": "mine"}


def test_a_folder_of_other_things_is_refused_before_any_work(tmp_path):
    (tmp_path / "notes").touch()
    with pytest.raises(UserError, match="not an empty folder"):
        publish_folder(tmp_path, overwrite=False, last="config").__enter__()


def test_a_draft_is_refused_as_soon_as_it_differs(tmp_path):
    old, draft = tmp_path / "old", tmp_path / "draft"
    old.write_text("abcdef")
    draft.write_text("abc")
    refuse_early(draft, old)
    draft.write_text("abx")
    with pytest.raises(UserError, match="--overwrite"):
        refuse_early(draft, old)
