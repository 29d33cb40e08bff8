/* For LD_PRELOAD: moves the wall clock by the seconds in the file that CLOCK_SHIFT names.
 * libfaketime would do, but it makes Python's time.sleep fail. */
#define _GNU_SOURCE
#include <errno.h>
#include <fcntl.h>
#include <semaphore.h>
#include <stdlib.h>
#include <sys/syscall.h>
#include <sys/time.h>
#include <time.h>
#include <unistd.h>

static long shift(void) {
    char text[32] = {0};
    const char *path = getenv("CLOCK_SHIFT");
    int saved = errno, file = path ? open(path, O_RDONLY | O_CLOEXEC) : -1;
    long seconds = file >= 0 && read(file, text, sizeof text - 1) > 0 ? atol(text) : 0;
    if (file >= 0) close(file);
    errno = saved;
    return seconds;
}

int clock_gettime(clockid_t clock, struct timespec *now) {
    int failed = syscall(SYS_clock_gettime, clock, now);
    if (!failed && (clock == CLOCK_REALTIME || clock == CLOCK_REALTIME_COARSE))
        now->tv_sec += shift();
    return failed;
}

int gettimeofday(struct timeval *now, void *zone) {
    int failed = syscall(SYS_gettimeofday, now, zone);
    now->tv_sec += shift();
    return failed;
}

/* Python 3.10 waits for a lock until a time on the wall clock. */
int sem_timedwait(sem_t *lock, const struct timespec *until) {
    struct timespec real = {until->tv_sec - shift(), until->tv_nsec};
    return sem_clockwait(lock, CLOCK_REALTIME, &real);
}
