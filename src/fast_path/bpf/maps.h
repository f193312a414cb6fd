// The maps that the program shares with user space. `../layout.rs` has the same structs, and
// describes their fields.

#pragma once

#include <linux/bpf.h>
#include <stdbool.h>

#include <bpf/bpf_endian.h>
#include <bpf/bpf_helpers.h>

#define MAX_UPSTREAMS 32
#define SOCKETS_PER_UPSTREAM 4
#define MAX_REQUESTS_PER_SOCKET 32768
#define TABLE_BITS 18
#define TABLE_SIZE (1 << TABLE_BITS)
#define MAX_MESSAGE 320
#define RATE_TABLES 16
#define RATE_SETS 8192
#define CHECKSUM_CHUNK 256
#define RATE_SET_SIZE 8

// A question has a name of up to 255 bytes, a type and a class. This is the next multiple of 8.
#define QUESTION_BUFFER 264

struct endpoint {
    __be32 ip[4];
    __be16 port;
    __u16 padding;
};

struct addresses {
    struct endpoint source;
    struct endpoint destination;
};

struct settings {
    __u64 generation;
    __u64 epoch;
    __u64 secret[2];
};

struct rate_limit {
    __u64 secret[2];
    __u64 cost;
    __u64 max_backlog;
    __u64 table;
};

struct rate_set {
    __u64 entries[RATE_SET_SIZE];
};

enum protocol { PROTOCOL_UDP, PROTOCOL_DNS, PROTOCOL_NTP };

enum direction { DIRECTION_REQUEST, DIRECTION_REPLY };

struct translation {
    struct addresses addresses;
    struct rate_limit rate_limit;
    __u64 generation;
    __u64 until;
    __u64 token;
    __u32 owner;
    __u16 protocol;
    __u16 direction;
    struct addresses key;
};

struct lease {
    struct rate_limit rate_limit;
    __u64 generation;
    __u64 until;
    __u32 owner;
    __u32 protocol;
    __u32 allow;
    __u32 deny;
    __u32 table;
    __u32 cycle_length;
    struct endpoint key;
    __u32 padding;
    __u64 turn;
    __u16 sockets[MAX_UPSTREAMS][SOCKETS_PER_UPSTREAM];
};

struct shared_socket {
    struct addresses addresses;
    __u64 token;
    __u64 attempts;
    __u64 used_ids[65536 / 64];
};

struct table {
    __u8 upstreams[TABLE_SIZE];
};

struct network_key {
    __u32 prefix_length;
    __u32 list;
    __u32 is_ipv4;
    __be32 ip[4];
};

struct pending_key {
    __u64 owner;
    __u64 token;
    __u64 id;
};

struct pending {
    struct addresses addresses;
    __u64 sent_at;
    __u64 ids[2];
    __u32 number;
    __u16 length;
    __u16 question_length;
    __u8 message[MAX_MESSAGE];
};

struct event {
    __u64 token;
    __u64 id;
    __u64 time;
    struct endpoint upstream;
    __u32 owner;
    __u32 number;
    __u16 length;
    __u8 direction;
    __u8 response_code;
};

// Working memory that is too large for the stack.
struct scratch {
    struct pending pending;
    __u64 question[QUESTION_BUFFER / 8];
    __u64 chunk[CHECKSUM_CHUNK / 8];
};

// Maps in this older form need no BTF, which would put the compiler's paths into the object.
struct map_definition {
    __u32 type;
    __u32 key_size;
    __u32 value_size;
    __u32 max_entries;
    __u32 flags;
};

#define MAP(name, type, key, value, max_entries, flags) \
    struct map_definition name SEC("maps") = { \
        BPF_MAP_TYPE_##type, sizeof(key), sizeof(value), max_entries, flags \
    }

MAP(settings, ARRAY, __u32, struct settings, 1, BPF_F_MMAPABLE);
MAP(interfaces, HASH, __u32, __u32, 64, 0);
MAP(translations, HASH, struct addresses, struct translation, 131072, BPF_F_NO_PREALLOC);
MAP(leases, HASH, struct endpoint, struct lease, 128, 0);
MAP(sockets, ARRAY, __u32, struct shared_socket, 512, 0);
MAP(tables, ARRAY, __u32, struct table, 16, 0);
MAP(networks, LPM_TRIE, struct network_key, __u32, 262144, BPF_F_NO_PREALLOC);
MAP(rates, ARRAY, __u32, struct rate_set, RATE_TABLES * RATE_SETS, BPF_F_MMAPABLE);
MAP(pending, HASH, struct pending_key, struct pending, 65536, BPF_F_NO_PREALLOC);
MAP(scratch, PERCPU_ARRAY, __u32, struct scratch, 1, 0);

struct map_definition events SEC("maps") = { .type = BPF_MAP_TYPE_RINGBUF, .max_entries = 4 << 20 };

static __always_inline void *array_get(struct map_definition *array, __u32 index)
{
    return bpf_map_lookup_elem(array, &index);
}

// The memory of a hash table's entry is reused as soon as user space removes it, even while the
// program reads it. So some values repeat their key, for the program to compare with its packet.
static __always_inline bool is_same_endpoint(const volatile struct endpoint *a,
                                             const struct endpoint *b)
{
    __u32 difference = a->port ^ b->port;
    for (int word = 0; word < 4; word++)
        difference |= a->ip[word] ^ b->ip[word];
    return difference == 0;
}
