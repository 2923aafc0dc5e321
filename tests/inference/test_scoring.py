import json

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from megatron.cli import main
from megatron.data.indexed import write_dataset
from megatron.engine.engine import Engine
from megatron.inference.perplexity import measure
from megatron.inference.scoring import Scorer, windows
from tests.harness import layout, on_ranks
from tests.hf.models import random_model, saved

IDS = torch.randint(101, (75,), generator=torch.Generator().manual_seed(1)).tolist()


@given(count=st.integers(0, 60), length=st.integers(1, 12), data=st.data())
def test_windows_score_each_token_once_with_enough_before_it(count, length, data):
    stride = data.draw(st.integers(1, length))
    spans = list(windows(range(count), length, stride))
    assert [n for ids, scored in spans for n in ids[-scored:]] == list(range(1, count))
    assert all(len(ids) == min(count, length + 1) for ids, _ in spans)
    assert all(scored <= stride for _, scored in spans[1:])


def log_probability(model, context, token):
    with torch.no_grad():
        return model(torch.tensor([context])).logits[0, -1].log_softmax(-1)[token].item()


def evaluate(capfd, flags):
    main(["evaluate", "--json", "--device", "cpu", *flags.split()])
    return json.loads(capfd.readouterr().out)


def test_the_loss_through_a_sliding_window(tmp_path, capfd):
    model = random_model("gpt2")
    terms = [log_probability(model, IDS[max(0, n - 7) : n], IDS[n]) for n in range(1, len(IDS))]
    write_dataset(tmp_path / "data", [IDS[:20], IDS[20:]])
    (tmp_path / "text").write_text("\ufeff" + " ".join(map(str, IDS)) + "\r\n")
    for data in f"--data-path {tmp_path}/data", f"--text-file {tmp_path}/text --micro-batch-size 5":
        found = evaluate(capfd, f"--load {saved('gpt2')} {data} --seq-length 7 --stride 1")
        assert (found["tokens"], found["loss"]) == (74, pytest.approx(-sum(terms) / 74, rel=1e-5))


def loss_of_windows(job, world):
    return measure(Scorer(Engine(job.engines[0], world), 2), IDS, 15, 6, 101)["loss"]


def test_any_layout_gives_that_loss():
    model = f"--pretrained-checkpoint {saved('opt')} --eval-only --eval-iters 1"
    spread = on_ranks(loss_of_windows, model, layout(2, 2, 2), "--sequence-parallel --zero-stage 3")
    assert spread == pytest.approx(8 * on_ranks(loss_of_windows, model), rel=1e-5)


TASKS = {
    "choice": """
output_type: multiple_choice
doc_to_text: "{{question}}"
doc_to_choice: choices
doc_to_target: answer
metric_list: [{metric: acc}]
""",
    "greedy": """
output_type: generate_until
doc_to_text: "{{question}}"
doc_to_target: "{{greedy}}"
generation_kwargs: {until: ["never"], max_gen_toks: 1}
metric_list: [{metric: exact_match}]
""",
    "rolling": """
output_type: loglikelihood_rolling
doc_to_text: ""
doc_to_target: "{{question}}"
metric_list: [{metric: word_perplexity}]
""",
}


@pytest.mark.filterwarnings("ignore")  # the harness's own
def test_the_harness_runs_local_tasks(tmp_path, capfd):
    pytest.importorskip("lm_eval")
    model, rows, total = random_model("gpt2"), [], 0
    for n in range(8):
        context, choices = IDS[n : 2 * n + 2], IDS[50 + n : 53 + n]
        scores = [log_probability(model, context, token) for token in range(101)]
        best = max(range(3), key=lambda each: scores[choices[each]])
        row = {"question": " ".join(map(str, context)), "choices": list(map(str, choices))}
        greedy = f" {scores.index(max(scores)) + (n >= 4)}"
        rows.append(row | {"answer": (best + (n >= 6)) % 3, "greedy": greedy})
        total += sum(log_probability(model, [100, *context[:i]], t) for i, t in enumerate(context))
    (tmp_path / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    data = json.dumps(
        {"data_files": {"test": f"{tmp_path}/rows.jsonl"}, "cache_dir": str(tmp_path)}
    )
    for name, text in TASKS.items():
        head = f"task: {name}\ndataset_path: json\ndataset_kwargs: {data}\ntest_split: test"
        (tmp_path / f"{name}.yaml").write_text(head + text)

    tasks = f"--tasks choice,greedy {tmp_path}/rolling.yaml --include-path {tmp_path}"
    found = evaluate(capfd, f"--load {saved('gpt2')} {tasks} --micro-batch-size 3")
    assert (found["choice"]["acc,none"], found["greedy"]["exact_match,none"]) == (0.75, 0.5)
    words = sum(len(row["question"].split()) for row in rows)
    expected = torch.tensor(-total / words).exp().item()
    assert found["rolling"]["word_perplexity,none"] == pytest.approx(expected, rel=1e-4)
