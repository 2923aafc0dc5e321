import pytest

from megatron.cli import main
from megatron.data.indexed import write_dataset
from megatron.data.tokenizer import NullTokenizer
from tests.harness import ROOT


@pytest.mark.parametrize("path", ["", "iter_0000003", "iter_0000003/manifest.json"])
def test_a_checkpoint(path, capsys):
    main(["inspect", str(ROOT / "tests/checkpoint/format_1" / path)])
    said = capsys.readouterr().out
    assert "iter_0000003: good" in said and "weight, exp_avg, exp_avg_sq" in said
    assert "--num-layers 2 --hidden-size 4" in said and "None" not in said and "False" not in said


def test_a_hugging_face_folder_is_pointed_to_its_flag(tmp_path):
    for name in "config.json", "model.safetensors":
        (tmp_path / name).touch()
    with pytest.raises(SystemExit, match="--pretrained-checkpoint"):
        main(["inspect", str(tmp_path)])


def test_a_dataset(tmp_path, capsys):
    tokenizer = NullTokenizer(10).description()
    write_dataset(tmp_path / "good", [[1, 2, 9], [7]], tokenizer=tokenizer)
    main(["inspect", f"{tmp_path}/good.idx"])
    said = " ".join(capsys.readouterr().out.split())
    assert "documents 2 in 2 sequences tokens 4, as uint16" in said and "largest id 9" in said

    write_dataset(tmp_path / "bad", [[1, 2, 10]], tokenizer=tokenizer)
    main(["inspect", f"{tmp_path}/bad", "--quick"])
    with pytest.raises(SystemExit, match=r"token 2 of .*bad\.bin is 10"):
        main(["inspect", f"{tmp_path}/bad"])


@pytest.mark.parametrize(
    ("path", "message"), [(".", "holds no checkpoint"), ("nothing", "No such file"), (None, "PATH")]
)
def test_what_is_neither(path, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(SystemExit, match=message):
        main(["inspect", *filter(None, [path])])
