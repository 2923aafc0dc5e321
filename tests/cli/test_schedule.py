import pytest

from megatron.cli import main


def test_the_terminal_picture_of_a_small_1f1b(capsys):
    main(["schedule", "--pipeline-model-parallel-size", "2", "--micro-batches", "2"])
    first, second, *_, caption = map(str.rstrip, capsys.readouterr().out.splitlines())
    assert first == "rank 0 F0 F1 .  .  B0--- .  B1---"
    assert second == "rank 1 .  F0 B0--- F1 B1--- .  ."
    assert "50.0% of useful time" in caption and "up to 2 micro-batches" in caption


@pytest.mark.parametrize(
    ("name", "ending", "magic"), [("zb-v", "png", b"PNG"), ("gpipe", "SVG", b"<svg")]
)
def test_an_image_is_written_in_the_format_of_its_ending(name, ending, magic, tmp_path):
    path = tmp_path / f"picture.{ending}"
    main(["schedule", "--pipeline-schedule", name, "--output", str(path)])
    assert magic in path.read_bytes()[:300]


@pytest.mark.parametrize("flags", ["--output a.gif", "--chunks 3", "--micro-batches 1000000000"])
def test_what_cannot_be_drawn_is_refused(flags):
    with pytest.raises(SystemExit, match=flags.split()[0]):
        main(["schedule", *flags.split()])
