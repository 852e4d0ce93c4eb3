// Loads and unloads the shared library, and two copies of it at once.
//   loading LIBRARY COPY
#define LAST_ERROR "not linked"
#include "kit.h"

#include <dirent.h>
#include <dlfcn.h>

#define CALL(library, name, ...) ((__typeof__(&name))dlsym(library, #name))(__VA_ARGS__)

static char **paths;
static unsigned char sent[LARGE], received[LARGE];

static void *load(int which) {
    void *library = dlopen(paths[which], RTLD_NOW | RTLD_GLOBAL);
    CHECK(library);
    return library;
}

static int descriptors(void) {
    DIR *folder = opendir("/proc/self/fd");
    int count = 0;
    while (readdir(folder)) {
        count++;
    }
    closedir(folder);
    return count;
}

static void unloading_leaves_no_descriptor_and_forks_go_on(int rank) {
    (void)rank;
    int before = descriptors();
    for (int round = 0; round < 3; round++) {
        void *library = load(0);
        nw_endpoint *endpoint;
        OK(CALL(library, nw_open, NULL, &endpoint));
        OK(CALL(library, nw_close, endpoint));
        EQUAL(dlclose(library), 0);
        EQUAL(descriptors(), before);
        pid_t child = start_process();
        if (child == 0) {
            exit(0);
        }
        EQUAL(exit_status(child), 0);
    }
}

static void two_copies_talk_and_one_serves_on_after_dlclose(int rank) {
    (void)rank;
    void *first = load(0), *second = load(1);
    CHECK(dlsym(first, "nw_open") != dlsym(second, "nw_open"));
    nw_config *config = CONFIG(.settings = SETTINGS("rungs=-kernel-copy,-local"));
    nw_endpoint *sender, *receiver;
    nw_address address;
    nw_completion completion;
    int64_t peer;
    OK(CALL(first, nw_open, config, &sender));
    OK(CALL(second, nw_open, config, &receiver));
    OK(CALL(second, nw_get_address, receiver, &address));
    // Connecting needs the second copy's thread.
    EQUAL(dlclose(second), 0);
    OK(CALL(first, nw_connect, sender, &address, &peer));
    second = load(1);

    fill(sent, LARGE, 1);
    EQUAL(CALL(second, nw_irecv, receiver, received, LARGE, NW_ANY_PEER, 0, NULL, 0, NULL),
          NW_PENDING);
    EQUAL(CALL(first, nw_isend, sender, sent, LARGE, peer, 0, NULL, 0, NULL), NW_PENDING);
    while (CALL(second, nw_poll, receiver, 0, &completion) == NW_AGAIN) {
        OK(CALL(first, nw_progress, sender));
    }
    OK(completion.code);
    CHECK(has_pattern(received, LARGE, 1) && completion.status.rung == NW_RUNG_STAGED);
    OK(CALL(first, nw_close, sender));
    OK(CALL(second, nw_close, receiver));
}

int main(int count, char **arguments) {
    EQUAL(count, 3);
    paths = arguments + 1;
    RUN(unloading_leaves_no_descriptor_and_forks_go_on, 1);
    RUN(two_copies_talk_and_one_serves_on_after_dlclose, 1);
}
