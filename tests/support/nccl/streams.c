/* The waits of the NCCL stand-in. They are native, so that a stack shows only the caller's frame. */
#include <pthread.h>
#include <sched.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdlib.h>
#include <unistd.h>

static _Thread_local atomic_int *queued;
static atomic_int in_flight;

/* The number of tasks on the calling thread's stream. */
atomic_int *stream(void) {
    if (!queued)
        queued = calloc(1, sizeof *queued);
    return queued;
}

atomic_int *operations(void) { return &in_flight; }

void add(atomic_int *counter, int change) { atomic_fetch_add(counter, change); }

/* With CUDA's name, which a native stack is searched for. */
bool cudaStreamSynchronize(void) {
    bool rests = getenv("STAND_IN_RESTS");
    while (atomic_load(stream()))
        rests ? usleep(5000) : sched_yield();
    return true;
}

/* As Work.wait, which is passed a timeout. */
bool wait_on_host(void *timeout) { return cudaStreamSynchronize(); }

static void *spin(void *unused) {
    for (;;)
        atomic_load(&in_flight) ? sched_yield() : usleep(5000);
}

/* NCCL's proxy thread has no name of its own, and spins while an operation is in flight. */
void start_proxy(void) {
    pthread_t thread;
    pthread_create(&thread, NULL, spin, NULL);
}

static void *fail(void *unused) { abort(); }

/* As NCCL's watchdog does: from a thread that Python does not know. */
void abort_process(void) {
    pthread_t thread;
    pthread_create(&thread, NULL, fail, NULL);
}
