"""Tracks the owner of each slot of the KV cache. No tensor code.

A slot is a page of one token. It is free, or private to one slot table, or held by a node of a radix tree, where any
later sequence with the same prefix finds it. Nodes that no slot table uses are evicted, least recently used first.
"""

from collections import OrderedDict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field

import numpy as np

from ..attention.tree import common_prefix
from .growing import Growing
from .side_pool import SidePool


@dataclass(eq=False)
class Node:
    tokens: np.ndarray
    slots: np.ndarray
    parent: "Node | None"
    children: dict[int, "Node"] = field(default_factory=dict)
    users: int = 0
    """How many slot tables use this node or one of its descendants."""


@dataclass(eq=False)
class SlotTable:
    """One sequence's slots: the first `shared` belong to the tree, down to `node`; the rest are private."""

    namespace: Hashable
    node: Node
    held: Growing
    shared: int = 0

    @property
    def slots(self) -> np.ndarray:
        return self.held.values

    def __len__(self) -> int:
        return len(self.slots)

    @property
    def exclusive(self) -> int:
        """How many slots closing this slot table would make available."""
        count, node = len(self) - self.shared, self.node
        while node.parent is not None and node.users == 1:
            count, node = count + len(node.slots), node.parent
        return count

    @property
    def last_fork(self) -> int:
        """The length of the longest prefix that another cached sequence continues differently."""
        length, node = self.shared, self.node
        while node.parent is not None and len(node.children) < 1 + (node is not self.node):
            length, node = length - len(node.slots), node.parent
        return length


class PrefixCache:
    def __init__(self, capacity: int, side_pools: Sequence[SidePool] = ()) -> None:
        self.capacity, self._side_pools = capacity, side_pools
        # A stack, so that memory that has already been touched is reused first.
        self._free = np.arange(capacity - 1, -1, -1)
        self._free_count = capacity
        self._roots: dict[Hashable, Node] = {}
        self._namespaces: dict[Node, Hashable] = {}
        # Children always come before their parents, so the first entry is a leaf.
        self._unused: OrderedDict[Node, None] = OrderedDict()
        self._unused_count = 0

    @property
    def available(self) -> int:
        """Slots that are free or can be evicted."""
        return self._free_count + self._unused_count

    @property
    def evictable(self) -> int:
        return self._unused_count

    @property
    def namespaces(self) -> list[Hashable]:
        return list(self._roots)

    def open(self, namespace: Hashable) -> SlotTable:
        """Start a sequence. It shares prefixes only within its namespace."""
        if namespace not in self._roots:
            root = self._roots[namespace] = Node(np.arange(0), np.arange(0), None)
            self._namespaces[root] = namespace
        slot_table = SlotTable(namespace, self._roots[namespace], Growing(np.arange(0)))
        self._enter(slot_table.node)
        return slot_table

    def reuse(self, slot_table: SlotTable, tokens: np.ndarray) -> None:
        """Grow the slot table along `tokens` for as long as they are cached."""
        if len(slot_table.slots) == slot_table.shared:
            for slots in self._descend(slot_table, tokens):
                slot_table.held.extend(slots)

    def extend(self, slot_table: SlotTable, tokens: np.ndarray, share: int) -> bool:
        """Give every token a slot, or return False if there is no room.

        New slots among the first `share` enter the tree at once. The caller must fill them in its next
        pass, in which other sequences may already read them.
        """
        if len(slot_table.slots) < share:
            self.reuse(slot_table, tokens[:share])
        held = len(slot_table.slots)
        if len(tokens) <= held:
            return True
        if len(tokens) - held > self.available:
            return False
        publish = held == slot_table.shared
        slot_table.held.extend(self._allocate(len(tokens) - held))
        if publish:
            self._attach(slot_table, tokens[:share])
        return True

    def extend_each(self, slot_tables: Sequence[SlotTable]) -> list[np.ndarray]:
        """Give each slot table one private slot, and return the slots of each. That many must be available."""
        new = self._allocate(len(slot_tables)).tolist()
        return [slot_table.held.append(slot) for slot_table, slot in zip(slot_tables, new, strict=True)]

    def close(self, slot_table: SlotTable, filled: np.ndarray) -> None:
        """End a slot table. The private slots that hold the tokens `filled` stay cached; the others are freed."""
        start = slot_table.shared
        if found := self._descend(slot_table, filled):  # The tree has these tokens already.
            for pool in self._side_pools:
                pool.move(slot_table.slots[start : slot_table.shared], np.concatenate(found))
            self._release(slot_table.slots[start : slot_table.shared])
        self._attach(slot_table, filled)
        self._release(slot_table.slots[slot_table.shared :])
        node: Node | None = slot_table.node
        while node is not None:
            node.users -= 1
            if not node.users:
                self._unused[node] = None
                self._unused_count += len(node.slots)
            node = node.parent

    def drop(self, namespace: Hashable) -> None:
        """Evict all of a namespace's nodes that no slot table uses."""
        nodes = [self._roots[namespace]] if namespace in self._roots else []
        for node in nodes:
            nodes.extend(node.children.values())
        for node in reversed(nodes):
            if not node.users:
                self._evict(node)

    def _descend(self, slot_table: SlotTable, tokens: np.ndarray) -> list[np.ndarray]:
        found = []
        while slot_table.shared < len(tokens) and (
            child := slot_table.node.children.get(int(tokens[slot_table.shared]))
        ):
            length = common_prefix(child.tokens, tokens[slot_table.shared :])
            slot_table.node = self._split(child, length) if length < len(child.tokens) else child
            slot_table.shared += length
            self._enter(slot_table.node)
            found.append(slot_table.node.slots)
        return found

    def _split(self, node: Node, length: int) -> Node:
        """Put a new parent above `node`, so that slot tables on `node` stay where they are."""
        assert node.parent is not None
        head = Node(node.tokens[:length], node.slots[:length], node.parent, users=node.users)
        node.parent.children[int(head.tokens[0])] = head
        node.tokens, node.slots, node.parent = node.tokens[length:], node.slots[length:], head
        head.children[int(node.tokens[0])] = node
        if not head.users:
            self._unused[head] = None
        return head

    def _attach(self, slot_table: SlotTable, tokens: np.ndarray) -> None:
        if slot_table.shared < len(tokens):
            own = slice(slot_table.shared, len(tokens))
            node = Node(tokens[own].copy(), slot_table.slots[own].copy(), slot_table.node, users=1)
            slot_table.node.children[int(node.tokens[0])] = node
            slot_table.node, slot_table.shared = node, len(tokens)

    def _enter(self, node: Node) -> None:
        if node in self._unused:
            del self._unused[node]
            self._unused_count -= len(node.slots)
        node.users += 1

    def _allocate(self, count: int) -> np.ndarray:
        """Take `count` slots, evicting if needed. The result is a view, which the next release overwrites."""
        while self._free_count < count:
            self._evict(next(iter(self._unused)))
        self._free_count -= count
        return self._free[self._free_count : self._free_count + count][::-1]

    def _release(self, slots: np.ndarray) -> None:
        for pool in self._side_pools:
            pool.detach(slots)
        self._free[self._free_count : self._free_count + len(slots)] = slots[::-1]
        self._free_count += len(slots)

    def _evict(self, leaf: Node) -> None:
        del self._unused[leaf]
        self._unused_count -= len(leaf.slots)
        self._release(leaf.slots)
        if leaf.parent is None:
            del self._roots[self._namespaces.pop(leaf)]
        else:
            del leaf.parent.children[int(leaf.tokens[0])]
