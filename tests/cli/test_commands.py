import io
import json
import subprocess
import sys
from pathlib import Path

import pytest

import lamina
from lamina.cli import COMMANDS
from lamina.utils.files.prompts import read_prompts
from lamina.utils.files.writing import write_text

PROMPTS = ["Hello, world", 'Grüße; "你好"']


def test_help_needs_neither_torch_nor_rich():
    program = "import sys, lamina.cli as c\n"
    program += "for name in c.COMMANDS:\n try: c.main([name, '--help'])\n except SystemExit: pass\n"
    done = subprocess.run(
        [sys.executable, "-c", program + "assert not {'torch', 'rich'} & set(sys.modules)"],
        capture_output=True,
        text=True,
    )
    assert (done.returncode, done.stderr, done.stdout.count("example:")) == (0, "", len(COMMANDS))


def test_generate_prints_what_the_engine_returns(llama, cli, monkeypatch):
    expected = lamina.load(llama.folder).generate(PROMPTS, max_new_tokens=9, do_sample=True, seed=1, top_p=0.8)
    flags = "--max_new_tokens", 9, "--do-sample", "true", "--seed=1", "--top_p", 0.8
    lines = cli("generate", llama.folder, "--prompt", PROMPTS[0], "--prompt", PROMPTS[1], "--jsonl", *flags).out
    assert [json.loads(line)["token_ids"] for line in lines.splitlines()] == [done.token_ids for done in expected]
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(f"{PROMPTS[1]}\n".encode())))
    assert cli("generate", "--model", llama.folder, *flags).out == expected[1].text + "\n"


def test_generate_takes_constraints_penalties_and_logprobs(llama, cli):
    options = {"response_format": {"type": "regex", "regex": "[a-f]{9}"}, "logit_bias": {"64": 2}}
    options |= {"no_repeat_ngram_size": 2, "suppress_tokens": 65, "presence_penalty": 0.5, "logprobs": 2}
    [expected] = lamina.load(llama.folder).generate("abc", stop="fd", **options)
    flags = [f"--{name.replace('_', '-')}={json.dumps(value)}" for name, value in options.items()]
    line = json.loads(cli("generate", llama.folder, "--prompt", "abc", "--jsonl", "--stop", "fd", *flags).out)
    assert line["text"] == expected.text
    assert [entry["logprob"] for entry in line["logprobs"]] == [entry.logprob for entry in expected.logprobs]


def test_chat_keeps_the_conversation(llama, cli, monkeypatch):
    engine, messages = lamina.load(llama.folder), [{"role": "system", "content": "s"}]
    for turn in ("a", "b"):
        messages.append({"role": "user", "content": turn})
        messages.append({"role": "assistant", "content": engine.chat(messages, max_new_tokens=5).text})
    monkeypatch.setattr(sys, "stdin", io.StringIO("a\n\nb\n"))
    printed = cli("chat", llama.folder, "--system", "s", "--max-new-tokens", 5).out
    assert printed == "".join(message["content"] + "\n" for message in messages[2::2])


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("generate --prompt a --max-new-token 3", "did you mean --max-new-tokens"),
        ("generate --prompt a --top-p 7", "top_p"),
        ("generate --prompts-file missing.txt", "missing.txt"),
        ("generate --prompt a --quant int3", "int8, fp8, int4, nvfp4"),
        ("bench --batch-size 0", "--batch-size"),
        ("bench --mode fast", "graph"),
        ("bench --json .", "folder"),
        ("bench --json /proc/none/r.json", "cannot write"),
        ("bench --batch-size {0} --input-length {0}".format(",".join(["1"] * 101)), "10,201 cells"),
        ("layers --layer-indices 0,2", "adjacent"),
        ("layers --layer-indices 2", "no layer 2"),
        ("layers --balance-method ImbalancedRanks", "--balance-ratio"),
        ("plan --memory lots", "--memory"),
        ("eval", "--text"),
    ],
    ids=lambda value: value[:30],
)
def test_bad_input_gets_one_line_and_status_2(llama, cli, words, message):
    command, *flags = words.split()
    printed = cli(command, llama.folder, *flags, status=2)
    assert (printed.out, printed.err.count("\n")) == ("", 1)
    assert message in printed.err


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a b.txt", "\n\n".join(PROMPTS) + "\n"),
        ("p.jsonl", "\n \n".join(json.dumps({"id": 1, "Prompt": p}, ensure_ascii=False) for p in PROMPTS)),
        ("p.CSV", 'id,prompt\n1,"Hello, world"\n,\n2,"Grüße; ""你好"""\n'),
        ("p.csv", 'My prompts;\n\nPROMPT;id\nHello, world;1\n"Grüße; ""你好""";2\n'),
        ("p.csv", 'text\nHello, world\nGrüße; "你好"'),
        ("p.tsv", 'id\t prompt \n1\tHello, world\n2\tGrüße; "你好"'),
    ],
    ids=lambda value: value[:8].encode("ascii", "ignore").decode(),
)
def test_prompt_files_as_people_save_them(tmp_path, encoding, newline, name, text):
    (tmp_path / name).write_bytes(text.replace("\n", newline).encode(encoding))
    assert read_prompts(tmp_path / name) == PROMPTS


@pytest.mark.parametrize(
    ("name", "data", "message"),
    [
        ("p.txt", b"a\nGr\xfc\xdfe", "line 2: this is not UTF-8"),
        ("p.txt", b"\n \n", "no prompts"),
        ("p.jsonl", b'"a"\n\n{"prompt": }', "line 3: invalid JSON"),
        ("p.jsonl", b"[" * 100_000, "nested too deeply"),
        ("p.csv", b"id,prompt\n1,a\n2,a,b", "line 3: more cells"),
        ("p.csv", b'id,prompt\n1,"a', "line 2"),
        ("p.csv", b"id,question\n1,a", "one of id, question"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_an_ambiguous_prompt_file_is_refused_with_its_line(tmp_path, name, data, message):
    (tmp_path / name).write_bytes(data)
    with pytest.raises(lamina.LaminaError, match=f"{name}.*{message}"):
        read_prompts(tmp_path / name)


def test_a_failed_write_leaves_the_old_file(tmp_path, monkeypatch):
    def full_disk(_):
        raise OSError(28, "No space left on device")

    write_text(file := tmp_path / "r.json", "old")
    monkeypatch.setattr("os.fsync", full_disk)
    with pytest.raises(lamina.LaminaError, match="No space left"):
        write_text(file, "new")
    assert [(path, Path.read_text(path)) for path in tmp_path.iterdir()] == [(file, "old")]
