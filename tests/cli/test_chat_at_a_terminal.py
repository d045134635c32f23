"""`lamina chat` in a process of its own, behind a pseudo-terminal."""

import json
import os
import pty
import select
import subprocess
import sys

import pytest

# Each conversation goes to a file. The model answers "endless" with no end, and anything else with "done".
PROGRAM = """
import fcntl, json, signal, sys, termios
from lamina.cli import main
from lamina.engine.core import EngineCore
fcntl.ioctl(0, termios.TIOCSCTTY, 0)
signal.signal(signal.SIGINT, signal.default_int_handler)
stream = EngineCore.stream
def recording(core, messages, options):
    with open(sys.argv[2], "w") as file:
        json.dump([message["content"] for message in messages], file)
    regex = "z{50000}" if messages[-1]["content"] == "endless" else "done"
    return stream(core, messages, {"response_format": {"type": "regex", "regex": regex}, "max_new_tokens": 50000})
EngineCore.stream = recording
sys.exit(main(["chat", sys.argv[1]]))
"""
UP = "\x1b[A"
READY = "\x1b[?2004h"  # The prompt turns bracketed paste on.


class Terminal:
    def __init__(self, folder, record):
        self._record = record
        self._master, slave = pty.openpty()
        self._unread = ""
        environment = os.environ | {"TERM": "xterm", "PROMPT_TOOLKIT_NO_CPR": "1"}
        ends = dict.fromkeys(["stdin", "stdout", "stderr"], slave)
        words = [sys.executable, "-c", PROGRAM, folder, record]
        self.process = subprocess.Popen(words, env=environment, start_new_session=True, **ends)
        os.close(slave)

    def wait_for(self, text):
        while text not in self._unread:
            assert select.select([self._master], [], [], 120)[0], self._unread
            self._unread += os.read(self._master, 4096).decode(errors="replace")
        self._unread = self._unread.partition(text)[2]

    def press(self, keys):
        os.write(self._master, keys.encode())

    def say(self, keys, answer="done"):
        """Returns the conversation that the model got."""
        self.wait_for(READY)
        self.press(keys + "\r")
        self.wait_for(answer)
        return json.loads(self._record.read_text())

    def close(self):
        self.process.kill()
        self.process.wait()
        os.close(self._master)


@pytest.fixture
def terminal(llama, tmp_path):
    terminal = Terminal(llama.folder, tmp_path / "conversation.json")
    yield terminal
    terminal.close()


@pytest.mark.parametrize("ending", ["/exit\r", "\x04"], ids=["/exit", "Ctrl-D"])
def test_history_pastes_interrupts_and_commands(terminal, ending):
    assert terminal.say("hello") == ["hello"]
    assert terminal.say(UP + "!") == ["hello", "done", "hello!"]
    assert terminal.say("\x1b[200~one\rtwo\x1b[201~")[-1] == "one\ntwo"
    terminal.wait_for(READY)
    terminal.press("/clear\r")
    assert terminal.say("endless", answer="zzz") == ["endless"]
    terminal.press("\x03")
    question, cut_short, last = terminal.say("again")
    assert (question, set(cut_short), last) == ("endless", {"z"}, "again")
    terminal.wait_for(READY)
    terminal.press(ending)
    assert terminal.process.wait(60) == 0
