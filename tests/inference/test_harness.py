"""`evaluate --tasks` gives the figures of the harness's own back end."""

import json

import pytest

from tests.hf.chat_models import CHATML, base_model, run, tokenizer_of
from tests.hf.models import load

pytestmark = pytest.mark.filterwarnings("ignore")  # the harness's own
ROWS = [
    {"question": "wrap the text ", "answer": "to width"},
    {"question": "a long line " * 60, "answer": "is cut"},
    {"question": "<s>", "answer": "the"},
    {"question": "fill", "answer": "a paragraph"},
]
_GENERATES = (
    "output_type: generate_until\nmetric_list: [{metric: exact_match}]\ngeneration_kwargs: "
)
TASKS = {
    "likely": "output_type: loglikelihood\nmetric_list: [{metric: perplexity}]",
    "rolling": "output_type: loglikelihood_rolling\nmetric_list: [{metric: word_perplexity}]",
    "until": _GENERATES + "{until: [e], max_gen_toks: 6}",
    "empty_stop": _GENERATES + "{until: [''], max_gen_toks: 6}",
}


@pytest.mark.parametrize("chats", [False, True])
def test_figures_and_texts_are_the_harnesss_own(chats, tmp_path, capfd, monkeypatch):
    lm_eval = pytest.importorskip("lm_eval")
    huggingface = pytest.importorskip("lm_eval.models.huggingface")
    from megatron.inference.harness import HarnessModel, find_tasks

    (tmp_path / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in ROWS))
    data = {"data_files": {"test": f"{tmp_path}/rows.jsonl"}, "cache_dir": str(tmp_path)}
    for name, text in TASKS.items():
        target = "question" if name == "rolling" else "answer"
        (tmp_path / f"{name}.yaml").write_text(
            f"task: {name}\ndataset_path: json\ndataset_kwargs: {json.dumps(data)}\n"
            f"test_split: test\ndoc_to_text: question\ndoc_to_target: {target}\n{text}"
        )
    texts = {HarnessModel: [], huggingface.HFLM: []}
    for kind, kept in texts.items():

        def recorded(self, requests, generate=kind.generate_until, kept=kept):
            kept += (answers := generate(self, requests))
            return answers

        monkeypatch.setattr(kind, "generate_until", recorded)

    folder = base_model(template=CHATML, generation={"eos_token_id": 2, "repetition_penalty": 1.5})
    expected = lm_eval.simple_evaluate(
        huggingface.HFLM(load(folder), tokenizer=tokenizer_of(folder)),
        tasks=list(TASKS),
        task_manager=find_tasks(list(TASKS), tmp_path)[0],
        num_fewshot=int(chats),
        apply_chat_template=chats,
        system_instruction="be brief" if chats else None,
    )["results"]
    capfd.readouterr()
    flags = ["--chat", "--system", "be brief", "--num-fewshot", 1] * chats
    tasks = "--tasks", *TASKS, "--include-path", tmp_path
    run("evaluate", "--load", folder, "--json", "--device", "cpu", *tasks, *flags)
    found = json.loads(capfd.readouterr().out)
    for task, metric in ("likely", "perplexity,none"), ("rolling", "word_perplexity,none"):
        assert found[task][metric] == pytest.approx(expected[task][metric], rel=1e-4)
    assert texts[HarnessModel] == texts[huggingface.HFLM] and any(texts[HarnessModel])
