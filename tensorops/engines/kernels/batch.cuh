// Many tiny steps in one launch. They are described by a table, so one kernel serves every network.
//
// The steps form waves, with a barrier between them. A warp takes an item of a step at a time: 32 outputs,
// or fewer if several lanes share each sum. It looks up its offsets while it waits at the barrier.

constexpr int WARPS = BLOCKS * THREADS / 32;

struct Schedule { int first_warp, items, wave, kind; };
struct Address { int slot, offset; };
struct alignas(16) Step {
    Address a, b, result;
    int outputs, terms, sharing_lanes, fast_outputs;
    int fast_table, slow_table, term_table;  // Where they start, in int4s.
};

#if BLOCKS > 1
#define TEAM __cluster_dims__(BLOCKS, 1, 1)
INLINE void arrive() { asm volatile("barrier.cluster.arrive.aligned;" ::: "memory"); }
INLINE void arrive_idle() { asm volatile("barrier.cluster.arrive.relaxed.aligned;" ::: "memory"); }
INLINE void depart() { asm volatile("barrier.cluster.wait.aligned;" ::: "memory"); }
#else
#define TEAM
INLINE void arrive() {}
INLINE void arrive_idle() {}
INLINE void depart() { asm volatile("barrier.sync 0;" ::: "memory"); }
#endif

// From `wave`, at whose end the warp has arrived, to the start of `target`.
INLINE void catch_up(int& wave, int target) {
    if (wave == target) return;
    __syncwarp();
    depart();
    #pragma unroll 1
    while (++wave < target) { arrive_idle(); depart(); }
}

// The offsets in both operands of the next few terms.
struct Terms { int4 pair[TERMS_A_TURN / 2]; };

template <class Kind> INLINE void run_item(const Arguments& arguments, const Step& step, int item, int& wave, int target) {
    const int4* const table = (const int4*)arguments.tensor[0];
    const int lane = threadIdx.x % 32, width = 32 / step.sharing_lanes, member = lane / width;
    const unsigned wanted = item * width + lane % width, output = min(wanted, step.outputs - 1u);
    const int4 fast = table[step.fast_table + output % step.fast_outputs];
    const int4 slow = table[step.slow_table + output / step.fast_outputs];
    const Terms* const terms = (const Terms*)(table + step.term_table);
    Terms next = terms[member];
    const auto start = [&](Address address) {
        return (address.slot == WORKSPACE_SLOT ? arguments.workspace : arguments.tensor[address.slot]) + address.offset;
    };
    const char* const a = start(step.a) + (fast.x + slow.x);
    const char* const b = start(step.b) + (fast.y + slow.y);
    char* const result = start(step.result) + (fast.z + slow.z);
    catch_up(wave, target);

    auto total = Kind::nothing();
    for (int turn = member; turn * TERMS_A_TURN < step.terms; turn += step.sharing_lanes) {
        const Terms now = next;
        next = terms[turn + step.sharing_lanes];
        decltype(total) values[TERMS_A_TURN];
        #pragma unroll
        for (int n = 0; n < TERMS_A_TURN; n++) {
            const int4 pair = now.pair[n / 2];
            // Terms beyond the last repeat the first, as a branch would make each load wait for the one before.
            values[n] = Kind::term(a + (n % 2 ? pair.z : pair.x), b + (n % 2 ? pair.w : pair.y));
        }
        #pragma unroll
        for (int n = 0; n < TERMS_A_TURN; n++) {
            const auto more = Kind::add(total, values[n]);
            total = turn * TERMS_A_TURN + n < step.terms ? more : total;
        }
    }
    for (int distance = 16; distance >= width; distance /= 2) total = Kind::add(total, from_lane_above(total, distance));
    if (member == 0 && wanted == output) Kind::store(result, total);
}

template <class... Kinds> INLINE void run_batch(const Arguments& arguments) {
    const int4* const table = (const int4*)arguments.tensor[0];
    const int4 head = table[0];
    const int count = head.x, last_wave = head.y;
    const Step* const steps = (const Step*)(table + head.z);
    const int warp = threadIdx.x / 32 * BLOCKS + blockIdx.x;
    int wave = 0;
    for (int base = 0; base < count; base += 32) {
        const int4 entry = table[1 + base + threadIdx.x % 32];
        const Schedule own = {entry.x, entry.y, entry.z, entry.w};
        const int first_item = (warp + WARPS - own.first_warp) % WARPS;
        for (unsigned due = __ballot_sync(~0u, first_item < own.items); due; due &= due - 1) {
            const int number = __ffs(due) - 1;
            const int target = __shfl_sync(~0u, own.wave, number), items = __shfl_sync(~0u, own.items, number);
            const int kind = __shfl_sync(~0u, own.kind, number);
            if (wave < target) arrive();
            const Step step = steps[base + number];
            for (int item = __shfl_sync(~0u, first_item, number); item < items; item += WARPS) {
                int n = 0;
                ((kind == n++ ? run_item<Kinds>(arguments, step, item, wave, target) : void()), ...);
            }
        }
    }
    __syncwarp();
    if (wave < last_wave) arrive();
    catch_up(wave, last_wave);
}
