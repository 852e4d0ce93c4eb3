// Every rank swaps a vector with both of its neighbours, with all four operations under way at once.
//
//   c++ ring.cpp $(pkg-config --cflags --libs nearwire) -o ring
//   nearwire run -n 3 ./ring
#include <nearwire.h>

#include <iostream>
#include <memory>
#include <numeric>
#include <stdexcept>
#include <vector>

static int check(int code) {
    if (code < 0) {
        throw std::runtime_error(nw_last_error());
    }
    return code;
}

static auto join() {
    nw_endpoint *endpoint;
    check(nw_join(&endpoint));
    return std::unique_ptr<nw_endpoint, decltype(&nw_close)>(endpoint, nw_close);
}

int main() try {
    constexpr std::size_t count = 100'000, bytes = count * sizeof(long);
    // These outlive the endpoint, which lets go of them as it closes after an exception.
    std::vector<long> ours, theirs(2 * count);
    const auto owner = join();
    nw_endpoint *endpoint = owner.get();
    const int rank = nw_rank(endpoint), size = nw_size(endpoint);
    const int neighbours[] = {(rank + 1) % size, (rank + size - 1) % size};
    ours.assign(count, rank);

    nw_options on_host = NW_OPTIONS_INIT;
    on_host.flags = NW_HOST;
    int pending = 0;
    for (int side = 0; side < 2; side++) {
        long *half = &theirs[side * count];
        pending += NW_PENDING == check(nw_irecv(endpoint, half, bytes, neighbours[1 - side], side,
                                                &on_host, 0, nullptr));
        pending += NW_PENDING == check(nw_isend(endpoint, ours.data(), bytes, neighbours[side],
                                                side, &on_host, 0, nullptr));
    }
    for (; pending > 0; pending--) {
        nw_completion completion;
        check(nw_poll(endpoint, NW_FOREVER, &completion));
        check(completion.code);
    }
    std::cout << "rank " << rank << " received a sum of "
              << std::accumulate(theirs.begin(), theirs.end(), 0L) << '\n';
} catch (const std::exception &error) {
    std::cerr << "ring: " << error.what() << '\n';
    return 1;
}
