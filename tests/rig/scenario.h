/* The scenario file that drives a stand-in library: one "key value" per line, read again whenever it is replaced.
 *
 * A GPU's key is "N.name", or "*.name" for every GPU. For any function F, "F.error" makes it return that code,
 * "F.hang" blocks it for as long as the key is set, "F.delay" slows it by so many milliseconds, and
 * "F.crash" kills the caller; F may be "all". */
#include <pthread.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <unistd.h>

#define MAX_ENTRIES 1024
#define NO_GPU (-1)

static struct { char key[96], value[256]; } entries[MAX_ENTRIES];
static int entry_count;
static struct stat loaded;
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;

static const char *scenario_path(void) {
    const char *path = getenv("STANDIN_SCENARIO");
    return path ? path : "";
}

static void reload(void) {
    struct stat current;
    FILE *file;
    pthread_mutex_lock(&lock);
    if (stat(scenario_path(), &current) == 0
        && (current.st_ino != loaded.st_ino || memcmp(&current.st_mtim, &loaded.st_mtim, sizeof current.st_mtim))
        && (file = fopen(scenario_path(), "r"))) {
        for (entry_count = 0; entry_count < MAX_ENTRIES; entry_count++)
            if (fscanf(file, " %95s %255[^\n]", entries[entry_count].key, entries[entry_count].value) != 2) break;
        fclose(file);
        loaded = current;
    }
    pthread_mutex_unlock(&lock);
}

/* Copies the value out, since another thread may reload the table. */
static int text(int gpu, const char *name, char *out, size_t size) {
    int best = -1;
    pthread_mutex_lock(&lock);
    for (int i = 0; i < entry_count; i++) {
        const char *key = entries[i].key, *dot = strchr(key, '.');
        if (gpu == NO_GPU ? !strcmp(key, name) : dot && !strcmp(dot + 1, name) && (key[0] == '*' ? best < 0 : key[0] <= '9' && atoi(key) == gpu))
            best = i;
    }
    if (best >= 0) snprintf(out, size, "%s", entries[best].value);
    pthread_mutex_unlock(&lock);
    return best >= 0 && strcmp(out, "-") != 0;
}

static int number(int gpu, const char *name, unsigned long long *out) {
    char value[256];
    if (!text(gpu, name, value, sizeof value)) return 0;
    *out = strtoull(value, NULL, 0);
    return 1;
}

static unsigned long long scripted(int gpu, const char *function, const char *what) {
    char key[96];
    unsigned long long value = 0;
    snprintf(key, sizeof key, "%s.%s", function, what);
    if (number(gpu, key, &value)) return value;
    snprintf(key, sizeof key, "all.%s", what);
    number(gpu, key, &value);
    return value;
}

/* Plays the function's script, and gives the error code that it should return. */
static int enter(int gpu, const char *function) {
    for (reload(); scripted(gpu, function, "hang"); reload()) usleep(20000);
    unsigned long long delay = scripted(gpu, function, "delay");
    if (delay) usleep(delay * 1000);
    if (scripted(gpu, function, "crash")) {
        setrlimit(RLIMIT_CORE, &(struct rlimit){0});
        raise(SIGSEGV);
    };
    return (int)scripted(gpu, function, "error");
}
