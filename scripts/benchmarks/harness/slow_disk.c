/* Preloaded into a process, makes each of its commits take a millisecond longer, as on a network disk. */
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

static int slowly(long call, int file) {
    struct timespec left = {0, 1000000};
    while (nanosleep(&left, &left) != 0) {}
    return syscall(call, file);
}

int fsync(int file) { return slowly(SYS_fsync, file); }
int fdatasync(int file) { return slowly(SYS_fdatasync, file); }
