"""The engine's one loop: schedule, execute, sample, update. `worker.py` has the thread that turns it."""

import time
from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from lamina.cache import KVCacheManager
from lamina.engine.admission import Admission
from lamina.engine.budget import PrefillBudget
from lamina.engine.graph_keys import padded_decode_key, prefill_key, unpadded_decode_key
from lamina.engine.lookahead import reserve_next_step
from lamina.engine.outputs import append_token, completion_of, last_delta, score_prompt
from lamina.engine.request import Call, Output, Request, Sequence
from lamina.engine.sampler import Sampler
from lamina.engine.scheduler import Chunk, Scheduler
from lamina.engine.sizing import CacheSizer
from lamina.engine.speculation import Drafter, Speculation
from lamina.errors import RankError
from lamina.loader.loaded_model import LoadedModel
from lamina.runner import GraphKey, ModelRunner, ScheduledSequence


class EngineLoop:
    """It is not thread-safe. An error goes to the call that it concerns; after one that escapes, `reset` it."""

    def __init__(self, loaded: LoadedModel, runner: ModelRunner, free_memory: Callable[[], int]) -> None:
        self.runner = runner
        self.manager = KVCacheManager(loaded.cache_layout)
        self.admission = Admission(self.manager)
        self.calls: dict[Call, None] = {}
        self._calibration = loaded.calibration
        self._group = loaded.model.group
        self._sizer = CacheSizer(self.manager, self.admission, loaded.settings, free_memory)
        self._budget = PrefillBudget(runner.backend.max_batch_tokens, is_timed=self._group.world_size == 1)
        self._scheduler = Scheduler(self.admission, self._budget)
        self._sampler = Sampler(runner.backend)
        self._overlaps_steps = runner.backend.overlaps_steps and runner.can_capture
        self._launched: list[tuple[Chunk, Tensor]] = []  # a step that is under way, with each chunk's logits

    def add(self, call: Call) -> None:
        if not (self.calls or call.options.keeps_cache):
            self.manager.release()
        self.calls[call] = None
        self._sizer.add(call)
        self.admission.add(call)

    def end(self, call: Call, last_output: Output | BaseException | None = None) -> None:
        """Finishes, fails or cancels it. The caller hears of it last, and so finds everything tidied up."""
        if call not in self.calls:
            return
        del self.calls[call]
        self.admission.remove(call)
        self._sizer.remove(call)
        if not self.calls:
            self._launched = []
        if call.options.clear_graphs_cache:
            self.runner.graphs.clear()
        if not (self.calls or call.options.keeps_cache):
            self.release_memory()
            if call.drafter:
                call.drafter.release_memory()
        if self._calibration and not isinstance(last_output, RankError):
            try:
                self._calibration.save(self._group)
            except Exception as error:
                last_output = error
        if last_output:
            call.send(last_output)

    def reset(self, error: BaseException) -> None:
        """Fails every call and starts afresh, whatever state an interrupt or a fault has left."""
        calls = self.calls
        self.calls = {}
        self._launched = []
        self.manager.release()
        self.admission.reset()
        self._sizer.reset()
        for call in calls:
            call.waiting.clear()
            call.send(error)

    def release_memory(self) -> None:
        """Frees the cache, its graphs and the scratch memory. No call may be in flight."""
        self.manager.release()
        self.runner.backend.release_scratch()

    def step(self) -> bool:
        """Returns False if there was nothing to do."""
        if self._finish_launched_step():
            return True
        chunks = self.schedule()
        if not chunks:
            return False
        started = time.perf_counter()
        graphs_recorded = self.runner.graphs_recorded
        try:
            speculations = self._propose_drafts(chunks)
            drafted = time.perf_counter()
            sequences = [_scheduled(chunk) for chunk in chunks]
            key, use_graph = self._graph_key(chunks, sequences)
            logits = self._execute(sequences, key, use_graph)
        except Exception as error:
            self._step_failed(chunks, error)
            return True
        prefill_tokens = sum(len(own.token_ids) for own in sequences if own.start < own.prompt_length)
        num_decoding = sum(own.start >= own.prompt_length for own in sequences)
        self._update(chunks, logits, may_look_ahead=use_graph and self._overlaps_steps)
        ended = time.perf_counter()
        is_typical = self.runner.graphs_recorded == graphs_recorded  # Recording takes longer than running.
        if is_typical:
            self._budget.record(prefill_tokens, num_decoding, ended - started)
        for speculation in speculations:
            speculation.finish(chunks, ended - drafted if is_typical else None)
        return True

    def schedule(self) -> list[Chunk]:
        for call in [request.call for request in self.admission.running if request.call.is_abandoned]:
            self.end(call)
        self._resize_cache()
        while True:
            for call in self.admission.admit(self._budget.max_tokens):
                self.end(call)
            preemptions = self.admission.preemptions
            chunks = self._scheduler.schedule()
            if chunks or self.admission.preemptions == preemptions:
                return chunks

    def _resize_cache(self) -> None:
        """If the memory is not there after all, the calls get the least that they need, or the largest fails."""
        try:
            self._sizer.resize(self.calls)
            return
        except Exception:
            if self._group.world_size > 1:  # One rank cannot make do with less than the others.
                raise
        while self.calls:
            try:
                self._sizer.start_over(self.calls)
                return
            except Exception as error:
                self.end(max(self.calls, key=lambda call: call.min_cache_shape.num_pages), error)

    def _propose_drafts(self, chunks: list[Chunk]) -> list[Speculation]:
        by_drafter: dict[Drafter, list[Chunk]] = {}
        for chunk in chunks:
            if (drafter := chunk.request.call.drafter) and chunk.request.is_decoding(chunk.sequence):
                by_drafter.setdefault(drafter, []).append(chunk)
        return [Speculation(drafter, own) for drafter, own in by_drafter.items()]

    def _execute(
        self, sequences: list[ScheduledSequence], key: GraphKey, use_graph: bool, token_ids: Tensor | None = None
    ) -> list[Tensor]:
        """Each sequence's logits."""
        assert self.manager.cache
        logits = self.runner.run(self.manager.cache, sequences, key, use_graph, token_ids)
        if len(sequences) == 1:
            return [logits]
        return list(logits.split([sequence.num_logits for sequence in sequences]))

    def _look_ahead(self, step: list[Chunk], token_ids: Tensor) -> None:
        """Launches the step after this one, if it can: see `lookahead.py`."""
        sequences = reserve_next_step(step, self.admission, self.manager)
        if not sequences:
            return
        chunks = [replace(chunk, stop=chunk.stop + 1) for chunk in step]
        try:
            logits = self._execute(sequences, *self._graph_key(chunks, sequences), token_ids)
        except Exception:
            if self._group.world_size > 1:  # One rank cannot take a step again while the others go on.
                raise
            return  # The step is then scheduled as usual, and its error goes where it belongs.
        self._launched = list(zip(chunks, logits, strict=True))

    def _finish_launched_step(self) -> bool:
        """For the requests that have not ended meanwhile. Returns whether there were any."""
        launched = [(chunk, logits) for chunk, logits in self._launched if chunk.request in self.admission.running]
        self._launched = []
        if not launched:
            return False
        started = time.perf_counter()
        graphs_recorded = self.runner.graphs_recorded
        self._update([chunk for chunk, _ in launched], [logits for _, logits in launched], may_look_ahead=True)
        if self.runner.graphs_recorded == graphs_recorded:
            self._budget.record(0, len(launched), time.perf_counter() - started)
        return True

    def _graph_key(self, chunks: list[Chunk], sequences: list[ScheduledSequence]) -> tuple[GraphKey, bool]:
        """Also whether to run the step as a graph."""
        calls = {chunk.request.call for chunk in chunks}
        first = chunks[0].request.call
        options = first.step_options
        pads_batches = self.runner.backend.pads_batches
        is_invariant = any(call.options.is_batch_invariant for call in calls)
        query_len = 1 + max(call.cache_shape.max_draft_tokens for call in calls)
        if any(own.start < own.prompt_length or len(own.token_ids) > query_len for own in sequences):
            key = replace(prefill_key(options, sequences), batch_invariant=is_invariant)
            return key, options.static_shapes and not (options.limit_graphs or pads_batches)
        if pads_batches:  # The cache's shape depends on other calls, so an invariant step's must not follow it.
            cache_shape = None if first.runs_alone else self.manager.shape
            key = padded_decode_key(options, query_len, sequences, cache_shape)
            if not self.runner.backend.pads_lengths:
                key = replace(key, max_seq_len=0)
        else:
            key = unpadded_decode_key(options, query_len, self.manager.shape)
        # Verifying drafts must round as plain decoding does, or a close call could go the other way.
        if is_invariant or any(call.drafter for call in calls):
            key = replace(key, batch_invariant=True)
        return key, options.static_shapes

    def _step_failed(self, chunks: list[Chunk], error: Exception) -> None:
        """Several calls try again apart, so that the error reaches only the one that causes it."""
        requests = dict.fromkeys(chunk.request for chunk in chunks)
        calls = dict.fromkeys(request.call for request in requests)
        for request in reversed(requests):
            self.admission.preempt(request, is_intact=False)
        for call in calls:
            call.is_suspect = True
            if len(calls) == 1 or self._group.world_size > 1:
                self.end(call, error)

    def _update(self, chunks: list[Chunk], all_logits: list[Tensor], may_look_ahead: bool) -> None:
        to_sample = []
        for chunk, logits in zip(chunks, all_logits, strict=True):
            request = chunk.request
            if request.call not in self.calls:  # An earlier chunk has failed it.
                continue
            self._commit(chunk.sequence, chunk.stop, written=chunk.stop + len(chunk.draft))
            if request.call.options.logits_bf16:
                logits = logits.to(torch.bfloat16)
            try:
                if chunk.stop in request.checkpoints:
                    assert chunk.sequence.slot is not None
                    self.manager.take_snapshot(chunk.sequence.slot)
                if request.is_scoring_prompt:
                    score_prompt(request, chunk.sequence, logits, first=chunk.stop - len(logits))
                if request.first_logit is not None:
                    self._deliver_logits(request, logits)
                elif chunk.sequence.num_pending_tokens:
                    continue
                elif request.beam_search:
                    self._advance_beams(request, chunk.sequence, logits[-1], chunks)
                else:
                    to_sample.append((chunk, logits))
            except Exception as error:
                self._fail(request.call, error, chunks)
        self._sample_and_verify(to_sample, chunks, may_look_ahead)

    def _sample_and_verify(
        self, to_sample: list[tuple[Chunk, Tensor]], step: list[Chunk], may_look_ahead: bool
    ) -> None:
        """Chooses tokens exactly as plain decoding would, for as long as they agree with a sequence's draft."""
        position = 0  # in the drafts
        while to_sample := [(chunk, logits) for chunk, logits in to_sample if chunk.request.call in self.calls]:
            rows = [logits[position - 1 - len(chunk.draft)] for chunk, logits in to_sample]
            sampling = self._sampler.start([chunk.request for chunk, _ in to_sample], rows)
            if may_look_ahead and len(to_sample) == len(step) and (token_ids := sampling.tokens_on_device) is not None:
                self._look_ahead(step, token_ids)
            tokens = self._sampler.finish(sampling)
            accepted = []
            for (chunk, logits), row, token in zip(to_sample, rows, tokens, strict=True):
                call = chunk.request.call
                if isinstance(token, BaseException):
                    self._fail(call, token, step)
                    continue
                try:
                    if call in self.calls and self._append(chunk, token, row, position):
                        accepted.append((chunk, logits))
                except Exception as error:
                    self._fail(call, error, step)
            to_sample = accepted
            position += 1

    def _append(self, chunk: Chunk, token: int, logits: Tensor, position: int) -> bool:
        """Returns whether the draft had this token, so that the step has computed the next one's logits too."""
        request = chunk.request
        sequence = chunk.sequence
        append_token(request, sequence, token, logits)
        delta = last_delta(request, sequence) if request.call.is_streamed else None
        if sequence.finish_reason:
            self._finish(request, delta or [completion_of(request, sequence)])
            return False
        if delta:
            request.call.send(Output(request.index, delta, is_last=False))
        if position < len(chunk.draft) and chunk.draft[position] == token:
            self._commit(sequence, len(sequence.tokens), written=0)
            return True
        return False

    def _advance_beams(self, request: Request, sequence: Sequence, logits: Tensor, step: list[Chunk]) -> None:
        search = request.beam_search
        assert search
        search.take_logits(sequence, logits)
        if any(beam.num_pending_tokens for beam in request.sequences):
            return
        try:
            children = search.advance(request)
        except BaseException as error:  # A user's logits_processor may raise anything.
            self._fail(request.call, error, step)
            return
        if not children:
            self._finish(request, [completion_of(request, beam) for beam in search.results()])
            return
        # A parent's first child takes over its slot. The others fork from that before the next step.
        parents = {parent.slot: parent for parent in request.sequences}
        for child in children:
            if parent := parents.pop(child.parent_slot, None):
                child.slot = parent.slot
                child.num_computed_tokens = parent.num_computed_tokens
        request.sequences = children
        for slot in parents:
            assert slot is not None
            self.manager.free(slot)

    def _deliver_logits(self, request: Request, logits: Tensor) -> None:
        assert request.first_logit is not None
        value = None
        if request.on_logits and len(logits):
            value = request.on_logits(logits, request.first_logit)
            request.first_logit += len(logits)
        if not request.sequences[0].num_pending_tokens:
            self._finish(request, value)
        elif value is not None:
            request.call.send(Output(request.index, value, is_last=False))

    def _commit(self, sequence: Sequence, length: int, written: int) -> None:
        assert sequence.slot is not None
        self.manager.commit(sequence.slot, sequence.tokens[sequence.num_computed_tokens : length], written)
        sequence.num_computed_tokens = length

    def _finish(self, request: Request, value: object) -> None:
        call = request.call
        self.admission.release(request)
        output = Output(request.index, value, is_last=True)
        if call.num_running or call.waiting:
            call.send(output)
        else:
            self.end(call, output)

    def _fail(self, call: Call, error: BaseException, step: list[Chunk]) -> None:
        """In the middle of an update, the slots of its other sequences may be ahead of their records."""
        for chunk in step:
            if chunk.request.call is call and chunk.request in self.admission.running:
                self.admission.release(chunk.request, is_intact=False)
        self.end(call, error)


def _scheduled(chunk: Chunk) -> ScheduledSequence:
    request = chunk.request
    sequence = chunk.sequence
    assert sequence.slot is not None
    start = sequence.num_computed_tokens
    tokens = sequence.tokens[start : chunk.stop] + chunk.draft
    num_logits = len(tokens)
    if request.call.options.trim_logits:
        num_logits = max(0, start + len(tokens) - max(start, request.first_wanted_logit(sequence)))
    return ScheduledSequence(sequence.slot, tokens, start, request.prompt_length, num_logits)
