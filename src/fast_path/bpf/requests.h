// Forwards DNS and NTP requests on the upstream sockets of a lease, and matches their replies.
//
// Each request stays in the map `pending` until its reply comes. Whoever deletes the entry owns the
// request: this program to deliver the reply, or user space to take the request over. So a client
// never gets two replies.

#pragma once

#include "dns.h"
#include "ingress.h"
#include "ntp.h"

// Marks a bit in the socket's set of used IDs. Returns false if it was marked already.
static __always_inline bool reserve_id(struct shared_socket *socket, __u16 bit)
{
    __u64 mask = 1ULL << (bit % 64);
    return (__sync_fetch_and_or(&socket->used_ids[bit / 64], mask) & mask) == 0;
}

// Gives the query a random ID that its socket has not used. One hash has four candidates.
static __always_inline bool draw_dns_id(const struct settings *shared, __u64 owner,
                                        struct shared_socket *socket, struct pending *query)
{
    __u64 candidates = siphash(shared->secret, socket->token, owner << 32 | query->number);
    for (int draw = 0; draw < 4; draw++, candidates >>= 16) {
        __u16 id = candidates;
        if (reserve_id(socket, id)) {
            query->ids[0] = query->ids[1] = id;
            return true;
        }
    }
    return false;
}

// Timestamps are hashed to the bits of the set. If two share a bit, the second is treated as used.
static __always_inline bool reserve_timestamps(struct shared_socket *socket,
                                               const struct pending *request)
{
    const __u64 golden_ratio = 0x9e3779b97f4a7c15;
    if (!reserve_id(socket, request->ids[0] * golden_ratio >> 48))
        return false;
    return request->ids[1] == request->ids[0] ||
           reserve_id(socket, request->ids[1] * golden_ratio >> 48);
}

// Returns the index of the upstream for the packet, by round-robin or by its client's address.
static __always_inline __u32 pick_upstream(struct lease *lease, const struct packet *packet)
{
    const struct endpoint *client = &packet->addresses.source;
    const struct table *table = array_get(&tables, lease->table);
    if (!table)
        return MAX_UPSTREAMS;
    __u64 cycle_length = lease->cycle_length;
    __u64 position;
    if (cycle_length != 0)
        position = __sync_fetch_and_add(&lease->turn, 1) % cycle_length;
    else
        position = xxh3(half_of(client, 0), half_of(client, 1)) >> (64 - TABLE_BITS);
    barrier_var(position);
    return table->upstreams[position % TABLE_SIZE];
}

// Returns a socket to the request's upstream on which its IDs are now reserved.
static __always_inline struct shared_socket *pick_socket(const struct settings *shared,
                                                         struct lease *lease,
                                                         const struct packet *packet,
                                                         struct pending *request)
{
    __u32 upstream = pick_upstream(lease, packet);
    if (upstream >= MAX_UPSTREAMS)
        return 0;
    __u32 first = bpf_get_prandom_u32();
    for (__u32 try = 0; try < SOCKETS_PER_UPSTREAM; try++) {
        __u16 index = lease->sockets[upstream][(first + try) % SOCKETS_PER_UPSTREAM];
        struct shared_socket *socket = array_get(&sockets, index);
        if (!socket || is_ipv4(&socket->addresses.destination) != packet->is_ipv4)
            return 0;
        __u64 number = __sync_fetch_and_add(&socket->attempts, 1);
        if (number >= MAX_REQUESTS_PER_SOCKET)
            return 0;
        request->number = number;
        bool is_reserved = lease->protocol == PROTOCOL_DNS ?
                               draw_dns_id(shared, lease->owner, socket, request) :
                               reserve_timestamps(socket, request);
        if (is_reserved)
            return socket;
    }
    return 0;
}

// Stores the request under each of its IDs.
// Whoever deletes the first ID's entry owns the request.
static __always_inline bool store_request(struct pending_key key, const struct pending *request)
{
    struct pending_key second_key = { key.owner, key.token, request->ids[1] };
    if (bpf_map_update_elem(&pending, &key, request, BPF_NOEXIST) != 0)
        return false;
    if (second_key.id == key.id)
        return true;
    if (bpf_map_update_elem(&pending, &second_key, request, BPF_NOEXIST) == 0)
        return true;
    bpf_map_delete_elem(&pending, &key);
    return false;
}

// Forwards a request that has passed the ingress filter. `until` is what the lease had at the start.
static __always_inline int forward_request(const struct settings *shared, struct lease *lease,
                                           __u64 until, const struct packet *packet,
                                           struct pending *request)
{
    const struct shared_socket *socket = pick_socket(shared, lease, packet, request);
    if (!socket)
        return TCX_NEXT;
    struct addresses addresses = socket->addresses;
    struct route route = {};
    enum routing routing = find_route(packet, &addresses, &route);
    // The lease has ended, or its memory now holds another.
    if (*(volatile __u64 *)&lease->until != until)
        return TCX_NEXT;
    // If only this upstream's share went up to the socket, it would be balanced a second time, and
    // the other upstreams would get too much. So end the lease, and let user space balance all.
    if (routing == NOT_ROUTED)
        lease->until = 0;
    if (routing != ROUTED)
        return TCX_NEXT;

    struct event *event = bpf_ringbuf_reserve(&events, sizeof(*event), 0);
    if (!event)
        return TCX_NEXT;
    struct pending_key key = { lease->owner, socket->token, request->ids[0] };
    if (!store_request(key, request)) {
        bpf_ringbuf_discard(event, 0);
        return TCX_NEXT;
    }
    *event = (struct event){
        .token = key.token,
        .id = key.id,
        .time = request->sent_at,
        .upstream = addresses.destination,
        .owner = key.owner,
        .number = request->number,
        .length = packet->payload_length,
        .direction = DIRECTION_REQUEST,
    };
    bpf_ringbuf_submit(event, 0);

    struct id_change id = {};
    if (lease->protocol == PROTOCOL_DNS)
        id = (struct id_change){ ((struct dns_header *)request->message)->id, bpf_htons(key.id) };
    return send(packet, &addresses, id, &route);
}

static __always_inline int handle_request(const struct settings *shared, struct lease *lease,
                                          const struct packet *packet, __u64 now)
{
    struct scratch *buffer = array_get(&scratch, 0);
    __u64 until = *(volatile __u64 *)&lease->until;
    if (!buffer || lease->generation != shared->generation || now >= until)
        return TCX_NEXT;
    if (!is_same_endpoint(&lease->key, &packet->addresses.destination))
        return TCX_NEXT;
    struct pending *request = &buffer->pending;
    bool is_request = lease->protocol == PROTOCOL_DNS ? read_dns_query(packet, request) :
                                                        read_ntp_request(packet, request);
    if (!is_request || !has_valid_checksum(packet, buffer))
        return TCX_NEXT;
    if (!is_allowed(lease, packet) || !charge(&lease->rate_limit, packet, now))
        return TCX_NEXT;
    request->addresses = packet->addresses;
    request->sent_at = now;
    request->length = packet->payload_length;
    int verdict = forward_request(shared, lease, until, packet, request);
    if (verdict == TCX_NEXT)
        refund(&lease->rate_limit, packet);
    return verdict;
}

// Delivers a reply to `request`, which was found under `key`.
static __always_inline int forward_reply(const struct packet *packet, struct pending_key key,
                                         const struct pending *request, struct id_change id,
                                         __u8 response_code, __u64 now)
{
    struct addresses addresses = { request->addresses.destination, request->addresses.source };
    struct route route = {};
    if (find_route(packet, &addresses, &route) != ROUTED)
        return TCX_NEXT;
    struct event *event = bpf_ringbuf_reserve(&events, sizeof(*event), 0);
    if (!event)
        return TCX_NEXT;
    *event = (struct event){
        .token = key.token,
        .time = now > request->sent_at ? now - request->sent_at : 0,
        .upstream = packet->addresses.source,
        .owner = key.owner,
        .number = request->number,
        .length = packet->payload_length,
        .direction = DIRECTION_REPLY,
        .response_code = response_code,
    };
    // The memory of an entry is reused as soon as it is deleted. No key is used twice, so if the
    // delete succeeds, all that was read from the entry before it belonged to this request.
    __u64 second_id = request->ids[1];
    key.id = request->ids[0];
    if (bpf_map_delete_elem(&pending, &key) != 0) {
        bpf_ringbuf_discard(event, 0);
        return TCX_NEXT;
    }
    bpf_ringbuf_submit(event, 0);
    if (second_id != key.id) {
        key.id = second_id;
        bpf_map_delete_elem(&pending, &key);
    }
    return send(packet, &addresses, id, &route);
}

static __always_inline int handle_dns_reply(const struct translation *socket,
                                            const struct packet *packet, __u64 now)
{
    struct scratch *buffer = array_get(&scratch, 0);
    struct dns_header header = {};
    if (!buffer || !load_payload(packet, 0, &header, sizeof(header)))
        return TCX_NEXT;
    struct pending_key key = { socket->owner, socket->token, bpf_ntohs(header.id) };
    const struct pending *query = bpf_map_lookup_elem(&pending, &key);
    if (!query || !is_dns_answer(packet, &header, query, buffer) ||
        !has_valid_checksum(packet, buffer))
        return TCX_NEXT;
    struct id_change id = { header.id, ((const struct dns_header *)query->message)->id };
    return forward_reply(packet, key, query, id, bpf_ntohs(header.flags) & DNS_RESPONSE_CODE, now);
}

static __always_inline int handle_ntp_reply(const struct translation *socket,
                                            const struct packet *packet, __u64 now)
{
    struct scratch *buffer = array_get(&scratch, 0);
    struct ntp_header header = {};
    if (!buffer || !load_payload(packet, 0, &header, sizeof(header)))
        return TCX_NEXT;
    struct pending_key key = { socket->owner, socket->token, bpf_be64_to_cpu(header.origin) };
    const struct pending *request = bpf_map_lookup_elem(&pending, &key);
    if (!request || !is_ntp_answer(&header, request) || !has_valid_checksum(packet, buffer))
        return TCX_NEXT;
    return forward_reply(packet, key, request, (struct id_change){}, 0, now);
}
