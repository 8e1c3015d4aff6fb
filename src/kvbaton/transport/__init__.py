"""Moves KV blocks from one worker's pool to another's, with NIXL and its UCX back end.

The destination of a handoff pulls. Once the source has leased its blocks, the destination's engine
asks for a `Read`, and each of its ranks does this:

1. `Reader.read` queues the read for the thread "reader".
2. That thread calls `Agent.start_read` for each rank of the source that has some of this rank's KV
   heads. The first read from a peer also connects to it.
3. It calls `Agent.poll` until every part has ended, and then tells the engine through `on_end`.

None of our code runs on the source meanwhile: its network card, its kernel or NIXL's own progress
thread answers. Leases, deadlines and quarantine are the engine's business, not this package's.

The other modules find out how the bytes travel, since UCX falls back to TCP without an error.
`ucx_log` captures UCX's output, `routes` parses its choice from that, `trial` makes a test read,
and `devices` and `advice` explain why RDMA is not used.
"""
