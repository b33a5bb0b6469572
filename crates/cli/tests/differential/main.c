#include "differential.h"

enum { HINT_ROUNDS = 24, ROUNDS = 24 };

int main(int argc, char **argv) {
    if (argc != 2) return fputs("usage: differential SEED\n", stderr), 2;
    setvbuf(stdout, NULL, _IOLBF, 0);
    seed_draws(strtoull(argv[1], NULL, 0));
    for (int round = 0; round < HINT_ROUNDS; round++) hints_round();
    open_nodes();
    for (int round = 0; round < ROUNDS; round++) {
        uint64_t kind = ONE_OF(FI_TAGGED, FI_TAGGED, FI_TAGGED, FI_MSG, FI_MULTI_RECV, FI_RMA, 0) & caps;
        if (kind == FI_TAGGED || kind == FI_MSG) message_round(kind == FI_TAGGED);
        else if (kind == FI_MULTI_RECV) multi_receive_round();
        else if (kind == FI_RMA) rma_round();
        else if (chance(60)) message_round(!(caps & FI_MSG));
        else if (!connected && chance(20)) reinsertion_round();
        else control_round();
    }
    last_round();
    close_nodes();
    return 0;
}
