
/* The model keeps state from one run to the next in `state`, which has STATE_BYTES bytes at any
 * address. Reset it before the first run. Each stream of inputs needs a state of its own. A run
 * that fails leaves it as it was. A copy of it must have the same address modulo @alignment@. */
#define @PREFIX@_STATE_BYTES @state_bytes@
void @prefix@_reset(void *state);
