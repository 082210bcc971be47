# mypy: allow-untyped-defs
"""The attention kernel for Hopper, in Gluon, which lets us order the asynchronous instructions ourselves.

A program has three partitions of warps. A producer loads blocks of keys and values into rings of shared memory, and two
consumers each take 64 queries through them. They take turns at the tensor cores, so that one's softmax overlaps the
other's products. The scheme is FlashAttention 3's ping-pong (Shah et al., 2024).
"""

from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from .quantise_kernel import FP8_LARGEST
from .steps import LOG2_E, fp8_operand, key_block, query_block, softmax_step

ROWS = gl.constexpr(64)  # of one consumer
CONSUMER_REGISTERS = gl.constexpr(240)
PRODUCER_REGISTERS = gl.constexpr(24)
REGISTERS = 168  # a thread's at the launch, before the producer gives its share away


def descriptor(x: Tensor, block: list[int]) -> TensorDescriptor:
    swizzle = min(128, block[-1] * x.itemsize)
    return TensorDescriptor.from_tensor(x, block, gl.NVMMASharedLayout(swizzle, 8 * x.itemsize, rank=4))


@gluon.jit(do_not_specialize=["heads", "queries", "text_blocks", "video_blocks", "video_keys", "text_column_stop",
                              "query_slots", "key_slots"])  # fmt: skip
def attention(
    q, k, v, out, lse,
    head_table, query_table, key_table, text_keys,
    q_scales, k_scales, v_scales,
    heads, queries, text_blocks, video_blocks, video_keys, text_column_stop, query_slots, key_slots,
    D: gl.constexpr, BLOCK_N: gl.constexpr, PRECISION: gl.constexpr, STAGES: gl.constexpr,
):  # fmt: skip
    sample = gl.program_id(1)
    head, start, rows, slot, first, short, end = query_block(head_table, query_table, heads, text_blocks, video_blocks)
    lane = sample * heads + head
    text = gl.load(text_keys + sample)
    count = gl.where(rows > 0, end - first + gl.cdiv(text, BLOCK_N), 0)
    listing = key_table, end, video_keys, text, text_column_stop, key_slots

    scale = gl.to_tensor(LOG2_E * D**-0.5)
    if PRECISION != "exact":
        scale *= gl.load(q_scales + lane * query_slots + slot)
        k_scales += lane * key_slots
    if PRECISION == "fp8":
        v_scales += lane * D

    # A producer arrives at a slot's `full` barrier by its load, and both consumers at its `empty` one.
    q_ring, k_ring, v_ring = _ring(q, 2), _ring(k, STAGES), _ring(v, STAGES)
    turns = _barriers(2, 1)
    hopper.fence_async_shared()

    origin = (sample.to(gl.int64) * queries + start) * heads + head
    rings = q_ring, k_ring, v_ring, turns
    walk = listing, first, short - first, count
    target = out + origin * D, lse + origin, heads, rows
    gl.warp_specialize(
        [
            (_consume, (gl.constexpr(0), rings, walk, target, scale, k_scales, v_scales, D, BLOCK_N, PRECISION)),
            (_consume, (gl.constexpr(1), rings, walk, target, scale, k_scales, v_scales, D, BLOCK_N, PRECISION)),
            (_produce, (q, k, v, rings, walk, sample, head, start, BLOCK_N, PRECISION)),
        ],
        [4, 1],
        [CONSUMER_REGISTERS, PRODUCER_REGISTERS],
    )


@gluon.jit
def _barriers(SLOTS: gl.constexpr, ARRIVALS: gl.constexpr):
    barriers = gl.allocate_shared_memory(gl.int64, [SLOTS, 1], mbarrier.MBarrierLayout())
    for slot in gl.static_range(SLOTS):
        mbarrier.init(barriers.index(slot), count=ARRIVALS)
    return barriers


@gluon.jit
def _ring(source, SLOTS: gl.constexpr):
    shape: gl.constexpr = source.block_type.shape
    blocks = gl.allocate_shared_memory(source.dtype, [SLOTS, 1, 1, shape[2], shape[3]], source.layout)
    return blocks, _barriers(SLOTS, 1), _barriers(SLOTS, 2)


@gluon.jit
def _fill(ring, i, source, position):
    """Load the ring's block number i, once its slot is free."""
    blocks, full, empty = ring
    slot, lap = i % blocks.shape[0], i // blocks.shape[0]
    mbarrier.wait(empty.index(slot), (lap & 1) ^ 1)  # a new barrier counts as having finished the lap before the first
    mbarrier.expect(full.index(slot), source.block_type.nbytes)
    tma.async_copy_global_to_shared(source, position, full.index(slot), blocks.index(slot))


@gluon.jit
def _acquire(ring, i):
    blocks, full, _ = ring
    slot, lap = i % blocks.shape[0], i // blocks.shape[0]
    mbarrier.wait(full.index(slot), lap & 1)
    return blocks.index(slot).reshape([blocks.shape[3], blocks.shape[4]])


@gluon.jit
def _release(ring, i, when):
    blocks, _, empty = ring
    mbarrier.arrive(empty.index(i % blocks.shape[0]), count=1, pred=when)


@gluon.jit
def _produce(q, k, v, rings, walk, sample, head, start, BLOCK_N: gl.constexpr, PRECISION: gl.constexpr):
    q_ring, k_ring, v_ring, _ = rings
    listing, first, _, count = walk
    if count > 0:
        for half in gl.static_range(2):
            _fill(q_ring, gl.to_tensor(half), q, [sample, head, start + half * ROWS, 0])
    for i in range(count):
        stop, column_stop, _length, _scale = key_block(first + i, listing, None, BLOCK_N, "exact")
        _fill(k_ring, i, k, [sample, head, stop - BLOCK_N, 0])
        if PRECISION == "fp8":
            _fill(v_ring, i, v, [sample, head, 0, column_stop - BLOCK_N])
        else:
            _fill(v_ring, i, v, [sample, head, stop - BLOCK_N, 0])


@gluon.jit
def _consume(
    HALF: gl.constexpr, rings, walk, target, scale, k_scales, v_scales,
    D: gl.constexpr, BLOCK_N: gl.constexpr, PRECISION: gl.constexpr,
):  # fmt: skip
    q_ring, k_ring, _v_ring, _turns = rings
    _listing, _first, whole, count = walk
    SCORES: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, BLOCK_N, 16 if PRECISION == "exact" else 32])
    OUTPUT: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, D, 32 if PRECISION == "fp8" else 16])
    acc = gl.zeros([ROWS, D], gl.float32, OUTPUT)
    peak = gl.full([ROWS], float("-inf"), gl.float32, gl.SliceLayout(1, SCORES))
    total = gl.zeros([ROWS], gl.float32, gl.SliceLayout(1, SCORES))

    if count > 0:
        query = _acquire(q_ring, gl.to_tensor(HALF))
        pending = _start_scores(query, k_ring, gl.to_tensor(0), SCORES, PRECISION)
        state = hopper.warpgroup_mma_wait(0, deps=[pending]), acc, peak, total
        for i in range(whole):
            state = _step(state, i, HALF, query, rings, walk, scale, k_scales, False, SCORES, PRECISION)
        # Only this loop masks. It takes the short blocks, then the text.
        for i in range(whole, count):
            state = _step(state, i, HALF, query, rings, walk, scale, k_scales, True, SCORES, PRECISION)
        _, acc, peak, total = state

    total = gl.where(total == 0, 1.0, total)  # No key was seen: the output is 0, and the peak is still -inf.
    acc *= _per_row(1 / total, acc)
    channels = gl.arange(0, D, gl.SliceLayout(0, OUTPUT))[None, :]
    if PRECISION == "fp8":
        acc *= gl.load(v_scales + channels)
        total /= FP8_LARGEST
    out, lse, heads, rows = target
    row = HALF * ROWS + gl.arange(0, ROWS, gl.SliceLayout(1, SCORES))
    gl.store(lse + row * heads, (peak + gl.log2(total)) / LOG2_E, row < rows)
    row = _per_row(row, acc)
    gl.store(out + (row * heads * D + channels), acc.to(out.dtype.element_ty), row < rows)


@gluon.jit
def _step(
    state, i, HALF: gl.constexpr, query, rings, walk, scale, k_scales,
    MASKED: gl.constexpr, SCORES: gl.constexpr, PRECISION: gl.constexpr,
):  # fmt: skip
    """The softmax and values of block i, and the scores of the next."""
    scores, acc, peak, total = state
    _, k_ring, v_ring, turns = rings
    listing, first, _, count = walk
    _, _, length, key_scale = key_block(first + i, listing, k_scales, scores.shape[1], PRECISION)
    _release(k_ring, i, True)
    _release(v_ring, i - 1, i > 0)
    if MASKED:
        scores = _masked(scores, length)
    weights, decay, peak, total = softmax_step(scores.to(gl.float32), scale * key_scale, peak, total, v_ring[0].dtype)

    values = _acquire(v_ring, i)
    operand = _operand(weights, v_ring[0].dtype, acc)
    # fp8 tensor cores keep a short accumulator, so there each block's product is added in fp32.
    FP8: gl.constexpr = PRECISION == "fp8"
    if FP8:
        values = values.permute([1, 0])
    else:
        acc *= _per_row(decay, acc)

    mbarrier.wait(turns.index(HALF), (i + HALF + 1) & 1)  # the first consumer has the first turn
    pending_values = hopper.warpgroup_mma(operand, values, acc, use_acc=not FP8, is_async=True)
    following = gl.minimum(i + 1, count - 1)  # the last block's scores are made twice, which spares a branch
    pending_scores = _start_scores(query, k_ring, following, SCORES, PRECISION)
    mbarrier.arrive(turns.index(1 - HALF), count=1)

    product = hopper.warpgroup_mma_wait(1, deps=[pending_values])
    if FP8:
        product += acc * _per_row(decay, acc)
    return hopper.warpgroup_mma_wait(0, deps=[pending_scores]), product, peak, total


@gluon.jit
def _start_scores(query, k_ring, i, SCORES: gl.constexpr, PRECISION: gl.constexpr):
    keys = _acquire(k_ring, i)
    unused = gl.full([ROWS, keys.shape[0]], 0, gl.int32 if PRECISION == "int8" else gl.float32, SCORES)
    return hopper.warpgroup_mma(query, keys.permute([1, 0]), unused, use_acc=False, is_async=True)


@gluon.jit
def _masked(scores, length):
    COLUMNS: gl.constexpr = scores.shape[1]
    valid = gl.arange(0, COLUMNS, gl.SliceLayout(0, scores.type.layout)) >= COLUMNS - length
    return gl.where(valid[None, :], scores.to(gl.float32), float("-inf"))


@gluon.jit
def _operand(weights, dtype: gl.constexpr, acc):
    rounded = fp8_operand(weights) if dtype == gl.float8e4nv else weights.to(dtype)
    PACK: gl.constexpr = 32 // dtype.primitive_bitwidth
    return gl.convert_layout(rounded, gl.DotOperandLayout(0, acc.type.layout, PACK))


@gluon.jit
def _per_row(x, like):
    return gl.convert_layout(x, gl.SliceLayout(1, like.type.layout), assert_trivial=True)[:, None]
