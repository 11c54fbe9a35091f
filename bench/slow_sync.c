// Preloaded, this makes every sync take 10 ms longer. Like a disk, it serves one at a time.
#define _GNU_SOURCE
#include <pthread.h>
#include <sys/syscall.h>
#include <unistd.h>

static pthread_mutex_t disk = PTHREAD_MUTEX_INITIALIZER;

static int slowly(long call, int file) {
    pthread_mutex_lock(&disk);
    usleep(10000);
    pthread_mutex_unlock(&disk);
    return syscall(call, file);
}

int fsync(int file) { return slowly(SYS_fsync, file); }
int fdatasync(int file) { return slowly(SYS_fdatasync, file); }
