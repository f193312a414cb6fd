// Two hash functions, each for an input of exactly 16 bytes. Both must give the same results as
// their counterparts in user space.

#pragma once

#include "maps.h"

static __always_inline __u64 rotate_left(__u64 value, int bits)
{
    return value << bits | value >> (64 - bits);
}

static __always_inline void sip_round(__u64 *v)
{
    v[0] += v[1];
    v[1] = rotate_left(v[1], 13) ^ v[0];
    v[0] = rotate_left(v[0], 32);
    v[2] += v[3];
    v[3] = rotate_left(v[3], 16) ^ v[2];
    v[0] += v[3];
    v[3] = rotate_left(v[3], 21) ^ v[0];
    v[2] += v[1];
    v[1] = rotate_left(v[1], 17) ^ v[2];
    v[2] = rotate_left(v[2], 32);
}

static __always_inline void sip_absorb(__u64 *v, __u64 word)
{
    v[3] ^= word;
    sip_round(v);
    v[0] ^= word;
}

// SipHash-1-3, whose results cannot be predicted without the key.
static __always_inline __u64 siphash(const __u64 *key, __u64 low, __u64 high)
{
    __u64 v[4] = {
        key[0] ^ 0x736f6d6570736575,
        key[1] ^ 0x646f72616e646f6d,
        key[0] ^ 0x6c7967656e657261,
        key[1] ^ 0x7465646279746573,
    };
    const __u64 length = 16;
    sip_absorb(v, low);
    sip_absorb(v, high);
    sip_absorb(v, length << 56);
    v[2] ^= 0xff;
    sip_round(v);
    sip_round(v);
    sip_round(v);
    return v[0] ^ v[1] ^ v[2] ^ v[3];
}

// Returns the high half of a 128-bit product. BPF has no instruction for that.
static __always_inline __u64 multiply_high(__u64 a, __u64 b)
{
    __u64 a_low = (__u32)a, a_high = a >> 32;
    __u64 b_low = (__u32)b, b_high = b >> 32;
    __u64 first = a_high * b_low + (a_low * b_low >> 32);
    __u64 second = a_low * b_high + (__u32)first;
    return a_high * b_high + (first >> 32) + (second >> 32);
}

// XXH3 with its default secret, from which the first two constants are derived.
static __always_inline __u64 xxh3(__u64 low, __u64 high)
{
    const __u64 length = 16;
    low ^= 0x6782737bea4239b9;
    high ^= 0xaf56bc3b0996523a;
    __u64 hash = length + __builtin_bswap64(low) + high + (low * high ^ multiply_high(low, high));
    hash ^= hash >> 37;
    hash *= 0x165667919e3779f9;
    return hash ^ hash >> 32;
}

// Returns the first (0) or the second (1) eight bytes of an address, as a little-endian number.
static __always_inline __u64 half_of(const struct endpoint *endpoint, int half)
{
    return endpoint->ip[2 * half] | (__u64)endpoint->ip[2 * half + 1] << 32;
}
