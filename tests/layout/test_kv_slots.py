"""Properties of matching caches to slots, and of packing them."""

from hypothesis import given, settings
from hypothesis import strategies as st

from vllm_tppad.layout.heads import Heads
from vllm_tppad.layout.kv_slots import RankCache, assign_slots, pack, strip_widths

quick = settings(derandomize=True, max_examples=200, deadline=None, database=None)
caches = st.builds(RankCache, st.fixed_dictionaries({"heads": st.integers(1, 5)})) | st.builds(
    RankCache, st.just({"heads": 1}), st.just(True), st.booleans()
)
models = st.integers(1, 6).flatmap(
    lambda ranks: st.lists(st.lists(caches, min_size=ranks, max_size=ranks), min_size=1, max_size=12)
)
sizes = st.lists(st.integers(1, 100), min_size=1, max_size=20)


def assignments(by_layer, kinds=1):
    by_name = {f"layer{index}": by_rank for index, by_rank in enumerate(by_layer)}
    groups = [names for first in range(kinds) if (names := list(by_name)[first::kinds])]
    return by_name, groups, [assign_slots(groups, by_name, rank) for rank in range(len(by_layer[0]))]


@quick
@given(models, st.integers(1, 3))
def test_each_real_cache_has_a_slot_of_its_own_that_holds_it(by_layer, kinds):
    by_name, groups, by_rank = assignments(by_layer, kinds)
    for rank, assignment in enumerate(by_rank):
        assert assignment.slots == by_rank[0].slots
        placed = {slot: layer for slot, layer in assignment.layer_by_slot.items() if layer}
        with_cache = [name for name in by_name if not by_name[name][rank].shared]
        assert sorted([*placed.values(), *assignment.aliases]) == sorted(with_cache)
        for slot, layer in placed.items():
            assert by_name[layer][rank].width <= assignment.slots[slot].width
            assert any(slot in group and layer in group for group in groups)
        for alias, owner in assignment.aliases.items():  # only zeros ever meet
            assert by_name[alias][rank].idle and by_name[owner][rank].idle and owner in placed.values()


@quick
@given(models)
def test_no_narrower_slots_would_do(by_layer):
    _, _, (assignment, *_) = assignments(by_layer)
    for heads in range(2, 6):
        needed = max(sum(cache.width >= (heads,) for cache in own) for own in zip(*by_layer, strict=True))
        assert sum(slot.width >= (heads,) for slot in assignment.slots.values()) == needed


@quick
@given(st.integers(2, 12), st.integers(0, 20), st.integers(1, 60))
def test_rotating_heads_take_an_even_share_to_within_one_head(ranks, extra, layers):
    heads = Heads(ranks + extra, ranks + extra)
    by_layer = [
        [RankCache({"heads": spans.kv.padded_size}) for spans in heads.spans(ranks, index)]
        for index in range(layers)
    ]
    _, _, (assignment, *_) = assignments(by_layer)
    assert sum(slot.sizes["heads"] for slot in assignment.slots.values()) == -(-layers * heads.kv // ranks)


@quick
@given(st.lists(sizes, min_size=1, max_size=5))
def test_each_group_fits_the_strips_and_each_strip_is_filled_by_some_group(groups):
    strips = strip_widths(groups)
    descending = [sorted(pages, reverse=True) for pages in groups]
    assert len(strips) == max(map(len, groups))
    for index, strip in enumerate(strips):
        pages = [pages[index] for pages in descending if index < len(pages)]
        assert strip in pages and all(page <= strip for page in pages)


@quick
@given(sizes, st.integers(1, 400))
def test_packing_keeps_every_item_and_overfills_only_what_cannot_fit_alone(items, room):
    groups = pack(items, fits=lambda group: sum(group) <= room)
    assert sorted(item for group in groups for item in group) == sorted(items)
    assert all(sum(group) <= room or len(group) == 1 for group in groups)


@quick
@given(st.integers(1, 60), st.integers(1, 12))
def test_equal_items_take_the_fewest_groups(count, each):
    assert len(pack([1] * count, fits=lambda group: sum(group) <= each)) == -(-count // each)
