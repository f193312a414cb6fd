// The fast path: a TC program that forwards UDP, DNS and NTP by rewriting their addresses.
//
// It forwards only what user space has put into the maps, and reports each packet in the ring
// `events`. Any other packet goes up to the sockets unchanged, and so does any packet for which a
// map or the ring has no room. `./build` compiles this file.

#include "requests.h"

// Forwards a datagram of a UDP flow, in either direction.
static __always_inline int handle_flow(const struct settings *shared,
                                       const struct translation *entry,
                                       const struct packet *packet, __u64 now)
{
    struct addresses addresses = entry->addresses;
    struct route route = {};
    if (entry->generation != shared->generation || now >= entry->until)
        return TCX_NEXT;
    if (find_route(packet, &addresses, &route) != ROUTED)
        return TCX_NEXT;
    struct event *event = bpf_ringbuf_reserve(&events, sizeof(*event), 0);
    if (!event)
        return TCX_NEXT;
    bool is_request = entry->direction == DIRECTION_REQUEST;
    *event = (struct event){
        .token = entry->token,
        .time = now,
        .upstream = is_request ? addresses.destination : packet->addresses.source,
        .owner = entry->owner,
        .length = packet->payload_length,
        .direction = entry->direction,
    };
    // This comes after the other reads, to show that they were all from this flow's entry.
    barrier();
    bool is_same_flow = is_same_endpoint(&entry->key.source, &packet->addresses.source) &&
                        is_same_endpoint(&entry->key.destination, &packet->addresses.destination);
    if (!is_same_flow || !charge(&entry->rate_limit, packet, now)) {
        bpf_ringbuf_discard(event, 0);
        return TCX_NEXT;
    }
    bpf_ringbuf_submit(event, 0);
    return send(packet, &addresses, (struct id_change){}, &route);
}

SEC("classifier")
int evenkeel(struct __sk_buff *skb)
{
    struct packet packet = { .skb = skb };
    if (!parse(&packet))
        return TCX_NEXT;
    const struct settings *shared = array_get(&settings, 0);
    if (!shared)
        return TCX_NEXT;

    struct lease *lease = bpf_map_lookup_elem(&leases, &packet.addresses.destination);
    if (lease && has_reverse_path(&packet))
        return handle_request(shared, lease, &packet, bpf_ktime_get_ns() - shared->epoch);

    const struct translation *entry = bpf_map_lookup_elem(&translations, &packet.addresses);
    if (!entry || !has_reverse_path(&packet))
        return TCX_NEXT;
    __u64 now = bpf_ktime_get_ns() - shared->epoch;
    switch (entry->protocol) {
    case PROTOCOL_DNS:
        return handle_dns_reply(entry, &packet, now);
    case PROTOCOL_NTP:
        return handle_ntp_reply(entry, &packet, now);
    default:
        return handle_flow(shared, entry, &packet, now);
    }
}

// The kernel offers `bpf_fib_lookup` only to programs whose licence is compatible with the GPL.
char program_license[] SEC("license") = "Dual MIT/GPL";
