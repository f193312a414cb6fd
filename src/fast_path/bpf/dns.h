// Recognises the DNS messages that need nothing but a new ID. `wire/dns/` handles all others.

#pragma once

#include "packet.h"

#define DNS_RESPONSE 0x8000
#define DNS_OPCODE 0x7800
#define DNS_RESPONSE_CODE 0x000f
#define TYPE_OPT 41
#define TYPE_IXFR 251
#define TYPE_AXFR 252
#define OPTION_CLIENT_SUBNET 8
#define MAX_NAME_LENGTH 255
#define MAX_LABEL_LENGTH 63
#define TYPE_AND_CLASS 4

// A name under ip6.arpa has 34 labels and the root.
#define MAX_LABELS 40
#define MAX_OPTIONS 3

struct dns_header {
    __be16 id;
    __be16 flags;
    __be16 questions;
    __be16 answers;
    __be16 authorities;
    __be16 additionals;
};

struct __attribute__((packed)) opt_record {
    __u8 name;
    __be16 type;
    __be16 udp_size;
    __u8 extended_code;
    __u8 version;
    __be16 flags;
    __be16 length;
};

struct option_header {
    __be16 code;
    __be16 length;
};

// Returns the length of the question in `message`, or 0 if its name is not well-formed.
static __noinline __u32 measure_question(const __u8 *message)
{
    __u64 at = 0;
    for (int label = 0; label < MAX_LABELS && at < MAX_NAME_LENGTH; label++) {
        // The mask bounds `at` for the verifier. The barrier keeps clang from removing it.
        barrier_var(at);
        __u8 length = message[sizeof(struct dns_header) + (at & 0xff)];
        if (length == 0)
            return at + 1 + TYPE_AND_CLASS;
        if (length > MAX_LABEL_LENGTH)
            return 0;
        at += 1 + length;
    }
    return 0;
}

static __always_inline bool load_opt_record(const struct packet *packet, __u32 at,
                                            struct opt_record *record)
{
    return load_payload(packet, at, record, sizeof(*record)) && record->name == 0 &&
           record->type == bpf_htons(TYPE_OPT);
}

// Returns whether the query ends with an OPT record at `at` that has no client subnet. The subnet
// in an answer would have to be compared with it.
static __always_inline bool ends_with_plain_edns(const struct packet *packet, __u32 at)
{
    struct opt_record record = {};
    if (!load_opt_record(packet, at, &record))
        return false;
    at += sizeof(record);
    if (at + bpf_ntohs(record.length) != packet->payload_length)
        return false;
    for (int count = 0; count < MAX_OPTIONS && at < packet->payload_length; count++) {
        struct option_header option = {};
        if (!load_payload(packet, at, &option, sizeof(option)))
            return false;
        if (option.code == bpf_htons(OPTION_CLIENT_SUBNET))
            return false;
        at += sizeof(option) + bpf_ntohs(option.length);
    }
    return at == packet->payload_length;
}

// Copies the packet into `query`, if it is a standard query with one question, is not a zone
// transfer, and has no record but OPT.
static __always_inline bool read_dns_query(const struct packet *packet, struct pending *query)
{
    __u64 length = packet->payload_length;
    barrier_var(length);
    if (length <= sizeof(struct dns_header) || length > MAX_MESSAGE)
        return false;
    if (!load_payload(packet, 0, query->message, length))
        return false;
    const struct dns_header *header = (const struct dns_header *)query->message;
    if (header->flags & bpf_htons(DNS_RESPONSE | DNS_OPCODE) || header->questions != bpf_htons(1))
        return false;
    if (header->answers != 0 || header->authorities != 0)
        return false;

    // A name that runs past the query meets older bytes of the buffer. The next load then fails.
    query->question_length = measure_question(query->message);
    __u32 end = sizeof(*header) + query->question_length;
    __be16 type_and_class[2] = {};
    if (query->question_length == 0 ||
        !load_payload(packet, end - TYPE_AND_CLASS, type_and_class, TYPE_AND_CLASS))
        return false;
    if (type_and_class[0] == bpf_htons(TYPE_IXFR) || type_and_class[0] == bpf_htons(TYPE_AXFR))
        return false;
    if (header->additionals == 0)
        return end == length;
    return header->additionals == bpf_htons(1) && ends_with_plain_edns(packet, end);
}

// Returns whether the first `length` bytes of two questions are equal.
static __noinline bool is_same_question(const __u32 *a, const __u32 *b, __u32 length)
{
    for (__u32 word = 0; word < QUESTION_BUFFER / 4; word++) {
        __u32 difference = a[word] ^ b[word];
        __u32 left = length - 4 * word;
        // The byte order is little-endian, so the shift removes the bytes after the question.
        if (left <= 4)
            return difference << (32 - 8 * left) == 0;
        if (difference != 0)
            return false;
    }
    return false;
}

// Returns whether the packet is a response that repeats the question of `query` byte for byte, and
// whose whole response code is in its header.
static __always_inline bool is_dns_answer(const struct packet *packet,
                                          const struct dns_header *header,
                                          const struct pending *query, struct scratch *buffer)
{
    if ((header->flags & bpf_htons(DNS_RESPONSE | DNS_OPCODE)) != bpf_htons(DNS_RESPONSE))
        return false;
    __u64 length = query->question_length;
    barrier_var(length);
    if (header->questions != bpf_htons(1) || length < 1 || length > QUESTION_BUFFER)
        return false;
    if (!load_payload(packet, sizeof(*header), buffer->question, length))
        return false;
    const __u32 *asked = (const __u32 *)(query->message + sizeof(*header));
    if (!is_same_question((const __u32 *)buffer->question, asked, length))
        return false;
    // Only errors have an extended response code, and they have no answer and no authority.
    if (header->answers != 0 || header->authorities != 0 || header->additionals == 0)
        return true;
    struct opt_record record = {};
    return load_opt_record(packet, sizeof(*header) + length, &record) && record.extended_code == 0;
}
