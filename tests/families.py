"""The check that every family passes: a tiny checkpoint against uncached transformers, at every step."""

import json

from support import EXACT, MODES, TOLERANCE, assert_matches, oracle_logits, random_prompts, relative_error

import lamina


def check_family(folder, oracle, boundaries=(), chunks=(1, 7), tolerance=TOLERANCE, **settings):
    """`boundaries` are the lengths at which something changes: windows, attention chunks, compression rates.

    Rows cross each of them while decoding, start exactly on it, and are prefilled past twice its length.
    """
    vocab = oracle.config.get_text_config().vocab_size
    lengths = {1, 7, 33} | {max(1, length) for edge in boundaries for length in (edge - 3, edge, 2 * edge + 3)}
    prompts = random_prompts(*sorted(lengths), vocab=vocab)
    for mode in MODES:
        engine = lamina.load(folder, mode=mode, model_impl="lamina", **EXACT | settings)
        for chunk in (None, *chunks):
            assert_matches(engine, oracle, prompts, tolerance, prefill_chunk_size=chunk, reuse_prefix=False)
        assert relative_error(engine.logits(prompts[-1]), oracle_logits(oracle, prompts[-1])) <= tolerance
        if mode == "graph":
            assert python_ops(engine) == []


def python_ops(engine):
    """The names of the ops that the engine's recorded steps run in Python, between two pieces of tape."""
    graphs = [graph for by_shape in engine._runner._graphs.values() for graph in by_shape.values()]
    assert graphs, "no step was recorded"
    names = []
    for tape in (tape for graph in graphs for tape, _ in graph.parts.values()):
        entry = 0
        for piece in tape._pieces:
            native = hasattr(piece, "entries")
            if not native:
                names.append(tape.names[entry])
            entry += piece.end - piece.begin if native else 1
    return names


def edit_config(folder, remove=(), **fields):
    """Rewrites config.json: to damage it, or to put it in another version's spelling."""
    path = folder / "config.json"
    kept = {name: value for name, value in json.loads(path.read_text()).items() if name not in remove}
    path.write_text(json.dumps(kept | fields))
