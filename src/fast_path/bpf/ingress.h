// A listener's `allow`, `deny` and `rate_limit`. A packet that fails them goes up to the socket,
// where user space rejects it again, and counts and logs that.

#pragma once

#include "hash.h"
#include "packet.h"

#define NO_LIST 0
#define TIME_MASK ((1ULL << 50) - 1)
#define MAX_CONTENDED_TRIES 3

static __always_inline bool list_has_client(__u32 list, const struct packet *packet)
{
    struct network_key key = { .list = list, .is_ipv4 = packet->is_ipv4 };
    key.prefix_length = 8 * (sizeof(key) - sizeof(key.prefix_length));
    __builtin_memcpy(key.ip, packet->addresses.source.ip, sizeof(key.ip));
    return bpf_map_lookup_elem(&networks, &key) != 0;
}

static __always_inline bool is_allowed(const struct lease *lease, const struct packet *packet)
{
    __u32 allow = lease->allow;
    __u32 deny = lease->deny;
    if (deny != NO_LIST && list_has_client(deny, packet))
        return false;
    return allow == NO_LIST || list_has_client(allow, packet);
}

// A client is an IPv4 address or an IPv6 /64.
static __always_inline __u64 hash_client(const struct rate_limit *limit,
                                         const struct packet *packet)
{
    const struct endpoint *client = &packet->addresses.source;
    return siphash(limit->secret, half_of(client, 0), packet->is_ipv4 ? half_of(client, 1) : 0);
}

// Returns the entry of a client, or else the one that it would evict. This table is shared with
// `limits/rate_limit.rs`, which explains it.
static __always_inline __u64 *rate_entry(const struct rate_limit *limit, __u64 hash)
{
    struct rate_set *set = array_get(&rates, limit->table * RATE_SETS + hash % RATE_SETS);
    if (!set)
        return 0;
    __u64 *earliest = &set->entries[0];
    __u64 earliest_time = TIME_MASK;
    for (int index = 0; index < RATE_SET_SIZE; index++) {
        __u64 entry = set->entries[index];
        if ((entry ^ hash) <= TIME_MASK)
            return &set->entries[index];
        if ((entry & TIME_MASK) < earliest_time) {
            earliest = &set->entries[index];
            earliest_time = entry & TIME_MASK;
        }
    }
    return earliest;
}

static __noinline bool charge_entry(const struct rate_limit *limit, __u64 hash, __u64 now)
{
    __u64 *entry = rate_entry(limit, hash);
    if (!entry)
        return false;
    for (int try = 0; try < MAX_CONTENDED_TRIES; try++) {
        __u64 stored = *(volatile __u64 *)entry;
        __u64 backlog = limit->cost;
        if ((stored ^ hash) <= TIME_MASK && (stored & TIME_MASK) > now)
            backlog += (stored & TIME_MASK) - now;
        if (backlog > limit->max_backlog)
            return false;
        __u64 charged = (hash & ~TIME_MASK) | ((now + backlog) & TIME_MASK);
        if (__sync_val_compare_and_swap(entry, stored, charged) == stored)
            return true;
    }
    return false;
}

static __noinline void refund_entry(const struct rate_limit *limit, __u64 hash)
{
    __u64 cost = limit->cost;
    __u64 *entry = rate_entry(limit, hash);
    if (!entry)
        return;
    for (int try = 0; try < MAX_CONTENDED_TRIES; try++) {
        __u64 stored = *(volatile __u64 *)entry;
        if ((stored ^ hash) > TIME_MASK || (stored & TIME_MASK) < cost)
            return;
        if (__sync_val_compare_and_swap(entry, stored, stored - cost) == stored)
            return;
    }
}

// Returns whether the client may send one more datagram, and counts the datagram if so.
static __always_inline bool charge(const struct rate_limit *limit, const struct packet *packet,
                                   __u64 now)
{
    if (limit->cost == 0)
        return true;
    return charge_entry(limit, hash_client(limit, packet), now / 1000);
}

// Undoes `charge`, for a datagram that goes up to the socket and so is charged there.
static __always_inline void refund(const struct rate_limit *limit, const struct packet *packet)
{
    if (limit->cost != 0)
        refund_entry(limit, hash_client(limit, packet));
}
