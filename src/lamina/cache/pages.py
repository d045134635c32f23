"""The pages of a KV cache: who holds each, which tokens it has, and which to reuse next. There are no tensors here."""

import hashlib
from array import array
from collections import OrderedDict
from dataclasses import dataclass, field
from itertools import islice

from lamina.cache.base import PAGE_SIZE
from lamina.utils.sequences import common_prefix_length

MAX_PARTIAL_CANDIDATES = 16  # A match inside a page is looked for among the latest pages that start alike.


@dataclass(eq=False)
class Page:
    index: int
    ref_count: int = 0
    tokens: list[int] = field(default_factory=list)
    parent: bytes = b""  # the hash of all that comes before it
    hash: bytes = b""  # of its parent and its tokens, once it is full
    last_slot: int = 0  # that held it, and so may have the rings and states that go with it


class PagePool:
    """Only a full page has several holders. One that nobody holds keeps its tokens until its memory is needed."""

    def __init__(self, size: int = 0) -> None:
        self.size = size
        self.pages: list[Page] = []  # Those that were ever used, which are the first.
        self._unheld: OrderedDict[Page, None] = OrderedDict()  # in the order of eviction
        self._by_hash: dict[bytes, Page] = {}
        self._by_start: dict[tuple[bytes, int], dict[Page, None]] = {}  # by parent and first token

    @property
    def num_available(self) -> int:
        return self.size - self.num_held

    @property
    def num_held(self) -> int:
        return len(self.pages) - len(self._unheld)

    def match(self, salt: bytes, tokens: list[int]) -> tuple[list[Page], int]:
        """The pages with the longest prefix of the tokens, and its length. It may end inside the last page."""
        pages = []
        parent = salt
        length = 0
        while length + PAGE_SIZE <= len(tokens):
            page = self._by_hash.get(_hash(parent, tokens[length : length + PAGE_SIZE]))
            if page is None:
                break
            pages.append(page)
            parent = page.hash
            length += PAGE_SIZE
        rest = tokens[length : length + PAGE_SIZE]
        if not rest or (parent, rest[0]) not in self._by_start:
            return pages, length
        candidates = islice(reversed(self._by_start[parent, rest[0]]), MAX_PARTIAL_CANDIDATES)
        best = max(candidates, key=lambda page: common_prefix_length(page.tokens, rest))
        return [*pages, best], length + common_prefix_length(best.tokens, rest)

    def allocate(self) -> Page:
        """A page that has no tokens: by preference an empty one, and otherwise the least recently used."""
        page = next(iter(self._unheld), None)
        if page is None or (page.tokens and len(self.pages) < self.size):
            page = Page(len(self.pages))
            self.pages.append(page)
        self.acquire(page)
        self.clear(page)
        return page

    def acquire(self, page: Page) -> None:
        self._unheld.pop(page, None)
        page.ref_count += 1

    def release(self, page: Page) -> None:
        page.ref_count -= 1
        if page.ref_count == 0:
            self._unheld[page] = None
            if not page.tokens:
                self._unheld.move_to_end(page, last=False)

    def append(self, page: Page, parent: bytes, tokens: list[int]) -> None:
        """Records tokens that have been written to the page, so that `match` finds them."""
        if not page.tokens:
            page.parent = parent
            self._by_start.setdefault((parent, tokens[0]), {})[page] = None
        page.tokens += tokens
        if len(page.tokens) == PAGE_SIZE:
            page.hash = _hash(parent, page.tokens)
            self._by_hash[page.hash] = page

    def clear(self, page: Page) -> None:
        if not page.tokens:
            return
        start = page.parent, page.tokens[0]
        siblings = self._by_start[start]
        del siblings[page]
        if not siblings:
            del self._by_start[start]
        if self._by_hash.get(page.hash) is page:
            del self._by_hash[page.hash]
        page.tokens = []
        page.hash = b""


def _hash(parent: bytes, tokens: list[int]) -> bytes:
    """Cryptographic, so that no prompt can be made to get another's keys."""
    return hashlib.blake2b(parent + array("i", tokens).tobytes(), digest_size=16).digest()
