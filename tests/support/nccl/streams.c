/* The waits of the NCCL stand-in. They are native, so that a stack shows only the caller's frame. */
#include <pthread.h>
#include <sched.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdlib.h>
#include <time.h>
#include <unistd.h>

void *PyEval_SaveThread(void);
void PyEval_RestoreThread(void *state);
void *PyObject_CallFunctionObjArgs(void *callable, ...);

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

/* As `float(tensor)` and `if tensor:` do. It is called with the GIL. */
void *read_on_host(void *method, void *tensor) {
    if (atomic_load(stream())) {
        void *state = PyEval_SaveThread();
        cudaStreamSynchronize();
        PyEval_RestoreThread(state);
    }
    return PyObject_CallFunctionObjArgs(method, tensor, NULL);
}

static void spin_for(int seconds) {
    time_t end = time(NULL) + seconds;
    while (atomic_load(stream()) && time(NULL) <= end)
        sched_yield();
}

/* A compiled kernel's launch into a full queue. It is called with the GIL, and holds it for that
   many seconds at a time. In between it lets go, since the streams here are threads of Python's. */
void cuLaunchKernel(int seconds) {
    while (atomic_load(stream())) {
        void *state = PyEval_SaveThread();
        spin_for(1);
        PyEval_RestoreThread(state);
        spin_for(seconds);
    }
}

/* A launch that never lets go of the GIL, so the probe has no moment in which to report it. */
void cuLaunchKernelEx(void) { cudaStreamSynchronize(); }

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
