"""Which requests are running, and so have slots and pages, and which wait for them. There are no tensors here."""

from collections import Counter, OrderedDict
from itertools import islice

from lamina.cache import KVCacheManager, Prefix
from lamina.engine.request import Call, Request, Sequence
from lamina.utils.sequences import common_prefix_length

MIN_TOKENS_WORTH_WAITING = 16  # for another request to compute them
MAX_BACKLOG_CALLS = 16  # Every step looks at every running request, so no more than these start before they can run.
# A chat template writes the end of a prompt differently once the answer has come: it may drop the start of the
# reasoning, for one. So the snapshot for the next turn is taken this many tokens earlier.
SNAPSHOT_MARGIN = 16
MIN_TOKENS_WORTH_A_SNAPSHOT = 16
MAX_LEADERS = 16  # A new request is compared with so many of those that are prefilling.


class Admission:
    """Calls take turns at the free slots, and within a call requests keep their order.

    When pages run out, the request that was admitted last is preempted: it gives up its slot, waits at the front, and
    later computes again what has been evicted meanwhile. So the oldest always runs, and nothing starves.
    """

    def __init__(self, manager: KVCacheManager) -> None:
        self.preemptions = 0
        self.prompt_tokens = 0  # of all the requests that have started
        self.cached_tokens = 0  # of those
        self._manager = manager
        self.reset()

    def reset(self) -> None:
        self.running: dict[Request, None] = {}  # in the order of admission
        self._turns: OrderedDict[Call, None] = OrderedDict()  # the calls that have waiting requests
        self._reserved_slots = 0  # A beam search has all of its from the start.
        self._has_changed = False  # since `admit`
        self._passed_while_paused: list[Request] = []  # by `admit`

    @property
    def is_settled(self) -> bool:
        """Whether `admit` would start nothing, given that no running request is prefilling."""
        if not self._turns:
            return True
        has_woken = any(request.call.is_abandoned or not request.is_paused for request in self._passed_while_paused)
        return not (self._has_changed or has_woken)

    def add(self, call: Call) -> None:
        self._turns[call] = None
        self._has_changed = True

    def remove(self, call: Call) -> None:
        self._turns.pop(call, None)
        self._has_changed = True
        call.waiting.clear()
        if call.num_running:
            for request in [request for request in self.running if request.call is call]:
                self.release(request)

    def admit(self, max_backlog: int) -> list[Call]:
        """Starts what fits, up to `max_backlog` tokens of a call that no step has touched. Returns abandoned calls."""
        self._has_changed = False
        self._passed_while_paused = []
        if not self._turns:
            return []
        backlog = Counter[Call]()
        leaders = []
        paused = []
        for request in self.running:
            sequence = request.sequences[0]
            if request.is_paused:
                paused.append(request)
            elif sequence.num_computed_tokens < request.prompt_length:
                leaders.append(request)
                if not request.has_run:
                    backlog[request.call] += sequence.num_pending_tokens

        passed: list[Call] = []  # They keep their places.
        num_followers = 0
        total_backlog = backlog.total()
        while self._turns and num_followers < self._manager.shape.num_slots:
            if len(backlog) >= MAX_BACKLOG_CALLS and total_backlog >= max_backlog:
                break
            call, _ = self._turns.popitem(last=False)
            request = call.waiting[0]
            if request.is_paused:
                self._passed_while_paused.append(request)
                passed.append(call)
                continue
            if backlog[call] >= max_backlog or self._has_its_share(call):
                passed.append(call)
                continue
            has_slots = self._reserved_slots + call.options.num_beams <= self._manager.shape.num_slots
            if (has_slots or paused) and self._follows_a_leader(request, leaders):
                passed.append(call)
                num_followers += 1
                continue
            if not self._start(request, paused):
                passed.append(call)
                break  # Smaller requests may not overtake it, or it could wait for ever.
            if call.waiting:
                self._turns[call] = None
            backlog[call] += request.sequences[0].num_pending_tokens
            total_backlog += request.sequences[0].num_pending_tokens
            leaders.append(request)
        for call in reversed(passed):
            self._put_first(call)
        return [call for call in passed if call.is_abandoned]

    def make_room(self, request: Request) -> None:
        """For a running request's next step. It may preempt later ones, or the request itself."""
        while not self._place(request):
            paused = (other for other in reversed(self.running) if other.is_paused and other is not request)
            victim = next(paused, None) or next(reversed(self.running))
            self.preempt(victim)
            if victim is request:
                return

    def preempt(self, request: Request, is_intact: bool = True) -> None:
        self.release(request, is_intact)
        request.call.waiting.appendleft(request)
        self._put_first(request.call)
        request.num_preemptions += 1
        self.preemptions += 1

    def preempt_all(self) -> None:
        for request in reversed(list(self.running)):
            self.preempt(request)

    def release(self, request: Request, is_intact: bool = True) -> None:
        del self.running[request]
        self._has_changed = True
        request.call.num_running -= 1
        self._reserved_slots -= request.call.options.num_beams
        self._free_slots(request, is_intact)

    def _has_its_share(self, call: Call) -> bool:
        return call.num_running * call.options.num_beams >= call.cache_shape.num_slots

    def _follows_a_leader(self, request: Request, leaders: list[Request]) -> bool:
        """Whether a running request is about to compute a prefix of this one, which is then better copied."""
        sequence = request.sequences[0]
        if not leaders or len(sequence.tokens) <= MIN_TOKENS_WORTH_WAITING:
            return False
        reusable = self._reusable_tokens(request, sequence)
        cached = None
        for leader in islice(reversed(leaders), MAX_LEADERS):
            ahead = leader.sequences[0]
            shared = common_prefix_length(ahead.tokens, reusable) if leader.salt == request.salt else 0
            if shared < MIN_TOKENS_WORTH_WAITING or shared <= ahead.num_computed_tokens:
                continue
            if shared in leader.checkpoints:
                return True
            if cached is None:
                cached = self._manager.find_prefix(request.salt, reusable).length
            if shared >= cached + MIN_TOKENS_WORTH_WAITING:
                if self._manager.layout.has_slot_state:
                    leader.checkpoints.add(shared)
                return True
        return False

    def _start(self, request: Request, paused: list[Request]) -> bool:
        """Takes the first of a call's waiting requests, at the expense of paused ones if need be."""
        call = request.call
        call.waiting.popleft()
        slots = call.options.num_beams
        while self._reserved_slots + slots > self._manager.shape.num_slots or not self._place(request):
            self._free_slots(request)
            if not paused:
                call.waiting.appendleft(request)
                return False
            self.preempt(paused.pop())
        self.running[request] = None
        self._reserved_slots += slots
        call.num_running += 1
        request.has_run = False
        request.last_step = 0
        if request.cached_tokens is None:
            request.cached_tokens = request.sequences[0].num_computed_tokens
            self.prompt_tokens += request.prompt_length
            self.cached_tokens += request.cached_tokens
        return True

    def _place(self, request: Request) -> bool:
        """Gives each of its sequences a slot, and pages for all its tokens and a draft, as far as there are pages."""
        manager = self._manager
        draft_room = request.call.cache_shape.max_draft_tokens
        for sequence in request.sequences:
            if sequence.slot is None:
                prefix = self._prefix(request, sequence)
                sequence.slot = manager.allocate(request.salt, sequence.tokens, prefix)
                if sequence.slot is None:
                    return False
                sequence.num_computed_tokens = prefix.length
                self._plan_snapshots(request, prefix)
            if not manager.extend(sequence.slot, min(len(sequence.tokens) + draft_room, request.max_length)):
                return False
        return True

    def _plan_snapshots(self, request: Request, prefix: Prefix) -> None:
        """Where it parts from an earlier text, as after a system prompt, and near the end of its prompt."""
        if not (self._manager.layout.has_slot_state and _shares_prefixes(request.call)):
            return
        last = prefix.length
        for length in sorted({prefix.paged_length, request.prompt_length - SNAPSHOT_MARGIN}):
            is_far = last + MIN_TOKENS_WORTH_A_SNAPSHOT <= length < request.prompt_length
            if is_far and self._manager.wants_snapshot(length, request.max_length):
                request.checkpoints.add(length)
                last = length

    def _prefix(self, request: Request, sequence: Sequence) -> Prefix:
        if sequence.parent_slot is not None:
            return self._manager.prefix_in(sequence.parent_slot)
        return self._manager.find_prefix(request.salt, self._reusable_tokens(request, sequence))

    @staticmethod
    def _reusable_tokens(request: Request, sequence: Sequence) -> list[int]:
        """A token whose logits are wanted has to run."""
        if not _shares_prefixes(request.call):
            return []
        return sequence.tokens[: request.first_wanted_logit(sequence)]

    def _free_slots(self, request: Request, is_intact: bool = True) -> None:
        for sequence in request.sequences:
            if sequence.slot is not None:
                self._manager.free(sequence.slot, is_intact)
            sequence.slot = None
            sequence.parent_slot = None
            sequence.num_computed_tokens = 0

    def _put_first(self, call: Call) -> None:
        self._turns[call] = None
        self._turns.move_to_end(call, last=False)


def _shares_prefixes(call: Call) -> bool:
    return call.options.reuse_prefix and not call.runs_alone
