// The instructions of sm_90a that the warpgroup kernel uses. Its first warpgroup produces, and two more consume.

INLINE unsigned shared_address(const void* pointer) { return __cvta_generic_to_shared(pointer); }

INLINE void start_barrier(unsigned barrier, int arrivals) {
    asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(barrier), "r"(arrivals) : "memory");
}

INLINE void await_phase(unsigned barrier, unsigned parity) {
    unsigned done;
    do asm volatile("{ .reg .pred p; mbarrier.try_wait.parity.shared.b64 p, [%1], %2; selp.b32 %0, 1, 0, p; }"
                    : "=r"(done) : "r"(barrier), "r"(parity) : "memory");
    while (!done);
}

// compute-sanitizer's racecheck does not see that one lane arrives for all, and so reports the stages' readers.
INLINE void arrive_as_warp(unsigned barrier) {
    __syncwarp();
    if (threadIdx.x % 32 == 0) asm volatile("mbarrier.arrive.shared.b64 _, [%0];" ::"r"(barrier) : "memory");
}

// Arrives once this thread's `copy_async`s have landed.
INLINE void arrive_after_copies(unsigned barrier) {
    asm volatile("cp.async.mbarrier.arrive.noinc.shared.b64 [%0];" ::"r"(barrier) : "memory");
}

INLINE void bulk_load(char* shared, const char* global, int bytes, unsigned barrier) {
    asm volatile("mbarrier.expect_tx.shared.b64 [%0], %1;" ::"r"(barrier), "r"(bytes) : "memory");
    asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];"
                 ::"r"(shared_address(shared)), "l"(global), "r"(bytes), "r"(barrier) : "memory");
}

// A `streaming` store leaves the second-level cache first, so that it does not push out the operands.
template <bool streaming> INLINE void bulk_store(char* global, const char* shared, int bytes) {
    unsigned long long policy;
    if constexpr (streaming) asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(policy));
    else asm("createpolicy.fractional.L2::evict_normal.b64 %0;" : "=l"(policy));
    asm volatile("cp.async.bulk.global.shared::cta.bulk_group.L2::cache_hint [%0], [%1], %2, %3;"
                 ::"l"(global), "r"(shared_address(shared)), "r"(bytes), "l"(policy) : "memory");
}

// Bulk copies move aligned groups of 16 bytes, so the elements before and after those go one by one.
template <class T, bool is_aligned, bool streaming> INLINE void store_run(char* global, const char* shared, int bytes) {
    if constexpr (is_aligned) return bulk_store<streaming>(global, shared, bytes);
    const int head = min(int(-(unsigned long long)global % 16), bytes), tail = bytes - (bytes - head) % 16;
    if (tail > head) bulk_store<streaming>(global + head, shared + head, tail - head);
    EACH(n, int(16 / sizeof(T)) - 1) {
        const int at = n * sizeof(T);
        if (at < head) *(T*)(global + at) = *(const T*)(shared + at);
        if (tail + at < bytes) *(T*)(global + tail + at) = *(const T*)(shared + tail + at);
    }
}

// Stores two 8 x 8 matrices of halves. Lanes 0 to 15 give the addresses of their rows or, if `transposed`, their columns.
template <bool transposed, class T> INLINE void store_matrices(char* line, Pack<T, 2> upper, Pack<T, 2> lower) {
    unsigned x[2];
    memcpy(x, &upper, 4), memcpy(x + 1, &lower, 4);
    if constexpr (transposed)
        asm volatile("stmatrix.sync.aligned.m8n8.x2.trans.shared.b16 [%0], {%1, %2};" ::"r"(shared_address(line)), "r"(x[0]), "r"(x[1]) : "memory");
    else
        asm volatile("stmatrix.sync.aligned.m8n8.x2.shared.b16 [%0], {%1, %2};" ::"r"(shared_address(line)), "r"(x[0]), "r"(x[1]) : "memory");
}

INLINE void commit_stores() { asm volatile("cp.async.bulk.commit_group;" ::: "memory"); }
template <int pending> INLINE void await_stores() { asm volatile("cp.async.bulk.wait_group.read %0;" ::"n"(pending) : "memory"); }

// Tensor cores and bulk copies see a thread's writes to shared memory only after this.
INLINE void publish_shared() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

// The numbered barriers. Each consumer has its own of the last two.
enum : unsigned { CONSUMERS_BARRIER = 1, WRITERS_BARRIER, TURN_BARRIERS, VOTE_BARRIERS = TURN_BARRIERS + 2 };

INLINE unsigned consumer() { return threadIdx.x / 128 - 1; }
INLINE void sync_consumers() { asm volatile("bar.sync %0, 256;" ::"n"(unsigned(CONSUMERS_BARRIER)) : "memory"); }

// Waits for so many threads at a barrier, and says whether any of them has `own` set.
template <int threads> INLINE bool any_at_barrier(unsigned barrier, bool own) {
    unsigned any;
    asm volatile("{ .reg .pred p; setp.ne.u32 p, %1, 0; bar.red.or.pred p, %2, %3, p; selp.b32 %0, 1, 0, p; }"
                 : "=r"(any) : "r"(unsigned(own)), "r"(barrier), "n"(threads) : "memory");
    return any;
}

INLINE bool any_in_warpgroup(bool own) { return any_at_barrier<128>(VOTE_BARRIERS + consumer(), own); }

// The consumers take turns on the tensor cores. Left alone they fall into step, and then both prepare at the same time.
INLINE void await_turn() { asm volatile("bar.sync %0, 256;" ::"r"(TURN_BARRIERS + consumer()) : "memory"); }
INLINE void pass_turn() { asm volatile("bar.arrive %0, 256;" ::"r"(TURN_BARRIERS + 1 - consumer()) : "memory"); }

INLINE void begin_products() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
INLINE void commit_products() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }
INLINE void await_products() { asm volatile("wgmma.wait_group.sync.aligned 0;" ::: "memory"); }

// Stops the compiler from moving the use of registers across the instructions above.
template <int N> INLINE void pin(Accumulator<float, 1, N>& sums) { EACH(n, N) EACH(e, 4) asm volatile("" : "+f"(sums.sum[0][n][0][e]) :: "memory"); }
template <int N> INLINE void pin(unsigned (&x)[N][4]) { EACH(k, N) EACH(e, 4) asm volatile("" : "+r"(x[k][e]) :: "memory"); }

// The lane's number, which the compiler cannot move out of a loop. Offsets computed ahead would fill the registers.
INLINE unsigned fresh_lane() {
    unsigned lane;
    asm volatile("mov.u32 %0, %%laneid;" : "=r"(lane));
    return lane % 32;
}

