// Parses, routes and rewrites UDP packets over IPv4 and IPv6.

#pragma once

#include "maps.h"

#include <linux/if_ether.h>
#include <linux/if_packet.h>
#include <linux/in.h>
#include <linux/ip.h>
#include <linux/ipv6.h>
#include <linux/udp.h>

// These are missing from the kernel headers that the object is built with.
#define TCX_NEXT (-1)
#define TCX_DROP 2
#define FIB_LOOKUP_SKIP_NEIGH (1 << 2)
#define AF_INET 2
#define AF_INET6 10

#define LOOPBACK_INDEX 1
#define DONT_FRAGMENT 0x4000
#define FRAGMENT_BITS 0x3fff
#define DEFAULT_TTL 64
#define MAX_CHECKSUM_LENGTH 1536

struct packet {
    struct __sk_buff *skb;
    struct addresses addresses;
    __u32 udp_offset;
    __u32 payload_length;
    __sum16 checksum;
    bool is_ipv4;
};

// Where a packet leaves this host.
struct route {
    __u32 interface;
    struct bpf_redir_neigh next_hop;
};

enum routing { ROUTED, TOO_LARGE, NOT_ROUTED };

// A change to the first two bytes of the payload, which are the ID of a DNS message.
struct id_change {
    __be16 from;
    __be16 to;
};

static __always_inline __u32 payload_offset(const struct packet *packet)
{
    return packet->udp_offset + sizeof(struct udphdr);
}

static __always_inline bool load_payload(const struct packet *packet, __u32 offset, void *into,
                                         __u64 length)
{
    return offset + length <= packet->payload_length &&
           bpf_skb_load_bytes(packet->skb, payload_offset(packet) + offset, into, length) == 0;
}

// Folds a sum of 32-bit words into a 16-bit sum in one's complement.
static __always_inline __u32 fold(__u64 sum)
{
    sum = (sum & 0xffffffff) + (sum >> 32);
    sum = (sum & 0xffff) + (sum >> 16);
    sum = (sum & 0xffff) + (sum >> 16);
    return (sum & 0xffff) + (sum >> 16);
}

static __always_inline __u32 ipv4_header_sum(const struct iphdr *header)
{
    __u32 words[sizeof(*header) / 4];
    __builtin_memcpy(words, header, sizeof(words));
    return fold((__u64)words[0] + words[1] + words[2] + words[3] + words[4]);
}

static __always_inline void set_ipv4(struct endpoint *endpoint, __be32 ip)
{
    endpoint->ip[2] = bpf_htonl(0xffff);
    endpoint->ip[3] = ip;
}

static __always_inline bool is_ipv4(const struct endpoint *endpoint)
{
    return endpoint->ip[0] == 0 && endpoint->ip[1] == 0 && endpoint->ip[2] == bpf_htonl(0xffff);
}

// Returns the length of the IP payload, or 0 if the packet is not for this program. That includes
// the source addresses that the kernel drops as martians: 0/8, loopback, multicast and above.
static __always_inline __u32 parse_ipv4(struct packet *packet)
{
    struct iphdr header = {};
    if (bpf_skb_load_bytes(packet->skb, ETH_HLEN, &header, sizeof(header)) != 0)
        return 0;
    if (header.protocol != IPPROTO_UDP || header.version != 4 || header.ihl != sizeof(header) / 4)
        return 0;
    if (header.frag_off & bpf_htons(FRAGMENT_BITS) || ipv4_header_sum(&header) != 0xffff)
        return 0;
    __u8 first_byte = bpf_ntohl(header.saddr) >> 24;
    if (first_byte == 0 || first_byte == 127 || first_byte >= 224)
        return 0;
    __u32 total_length = bpf_ntohs(header.tot_len);
    if (total_length < sizeof(header))
        return 0;
    set_ipv4(&packet->addresses.source, header.saddr);
    set_ipv4(&packet->addresses.destination, header.daddr);
    packet->is_ipv4 = true;
    packet->udp_offset = ETH_HLEN + sizeof(header);
    return total_length - sizeof(header);
}

// Like `parse_ipv4`. It accepts only global and unique local addresses, so none is link-local or
// looks like a mapped IPv4 address.
static __always_inline __u32 parse_ipv6(struct packet *packet)
{
    struct ipv6hdr header = {};
    if (bpf_skb_load_bytes(packet->skb, ETH_HLEN, &header, sizeof(header)) != 0)
        return 0;
    if (header.nexthdr != IPPROTO_UDP || header.version != 6)
        return 0;
    __u8 source = header.saddr.s6_addr[0];
    __u8 destination = header.daddr.s6_addr[0];
    if (source == 0 || source >= 0xfe || destination == 0 || destination >= 0xfe)
        return 0;
    __builtin_memcpy(packet->addresses.source.ip, &header.saddr, sizeof(header.saddr));
    __builtin_memcpy(packet->addresses.destination.ip, &header.daddr, sizeof(header.daddr));
    packet->udp_offset = ETH_HLEN + sizeof(header);
    return bpf_ntohs(header.payload_len);
}

// Returns whether the packet is one whole UDP datagram for this host, without IP options.
static __always_inline bool parse(struct packet *packet)
{
    struct __sk_buff *skb = packet->skb;
    if (skb->pkt_type != PACKET_HOST || skb->vlan_present || skb->gso_size != 0)
        return false;
    __u32 length = 0;
    if (skb->protocol == bpf_htons(ETH_P_IP))
        length = parse_ipv4(packet);
    else if (skb->protocol == bpf_htons(ETH_P_IPV6))
        length = parse_ipv6(packet);

    struct udphdr header = {};
    __u32 end = packet->udp_offset + length;
    bool is_padded = end < skb->len && skb->len <= ETH_ZLEN;
    if (length < sizeof(header) || (end != skb->len && !is_padded))
        return false;
    if (bpf_skb_load_bytes(skb, packet->udp_offset, &header, sizeof(header)) != 0)
        return false;
    bool lacks_required_checksum = header.check == 0 && !packet->is_ipv4;
    if (bpf_ntohs(header.len) != length || header.source == 0 || lacks_required_checksum)
        return false;
    packet->addresses.source.port = header.source;
    packet->addresses.destination.port = header.dest;
    packet->checksum = header.check;
    packet->payload_length = length - sizeof(header);
    return true;
}

// Finds the route that a socket would use to send the packet with `addresses`.
static __always_inline enum routing find_route(const struct packet *packet,
                                               const struct addresses *addresses,
                                               struct route *route)
{
    // For routing rules, the packets that this host sends come from the loopback interface.
    struct bpf_fib_lookup lookup = {
        .ifindex = LOOPBACK_INDEX,
        .l4_protocol = IPPROTO_UDP,
        .sport = addresses->source.port,
        .dport = addresses->destination.port,
        .tot_len = payload_offset(packet) + packet->payload_length - ETH_HLEN,
    };
    if (packet->is_ipv4) {
        lookup.family = AF_INET;
        lookup.ipv4_src = addresses->source.ip[3];
        lookup.ipv4_dst = addresses->destination.ip[3];
    } else {
        lookup.family = AF_INET6;
        __builtin_memcpy(lookup.ipv6_src, addresses->source.ip, sizeof(lookup.ipv6_src));
        __builtin_memcpy(lookup.ipv6_dst, addresses->destination.ip, sizeof(lookup.ipv6_dst));
    }
    long result = bpf_fib_lookup(packet->skb, &lookup, sizeof(lookup), FIB_LOOKUP_SKIP_NEIGH);
    if (result == BPF_FIB_LKUP_RET_FRAG_NEEDED)
        return TOO_LARGE;
    if (result != BPF_FIB_LKUP_RET_SUCCESS || !bpf_map_lookup_elem(&interfaces, &lookup.ifindex))
        return NOT_ROUTED;
    route->interface = lookup.ifindex;
    route->next_hop.nh_family = lookup.family;
    __builtin_memcpy(route->next_hop.ipv6_nh, lookup.ipv6_dst, sizeof(lookup.ipv6_dst));
    return ROUTED;
}

// Returns whether the route back to the packet's source leaves by the interface that it came in on.
// If it does not, the source may be forged, and the kernel's `rp_filter` has to decide.
static __noinline bool has_reverse_path(const struct packet *packet)
{
    struct addresses back = { packet->addresses.destination, packet->addresses.source };
    struct route route = {};
    return find_route(packet, &back, &route) == ROUTED && route.interface == packet->skb->ifindex;
}

// These two write the IP header that a socket would write, and keep no field of the sender's.

static __always_inline long write_ipv4_header(const struct packet *packet,
                                              const struct addresses *addresses)
{
    struct iphdr header = {
        .version = 4,
        .ihl = sizeof(header) / 4,
        .tot_len = bpf_htons(sizeof(header) + sizeof(struct udphdr) + packet->payload_length),
        // A router that ignores the flag below needs distinct IDs for its fragments.
        .id = bpf_get_prandom_u32(),
        .frag_off = bpf_htons(DONT_FRAGMENT),
        .ttl = DEFAULT_TTL,
        .protocol = IPPROTO_UDP,
        .saddr = addresses->source.ip[3],
        .daddr = addresses->destination.ip[3],
    };
    header.check = ~ipv4_header_sum(&header);
    return bpf_skb_store_bytes(packet->skb, ETH_HLEN, &header, sizeof(header), 0);
}

static __always_inline long write_ipv6_header(const struct packet *packet,
                                              const struct addresses *addresses)
{
    struct ipv6hdr header = {
        .version = 6,
        .payload_len = bpf_htons(sizeof(struct udphdr) + packet->payload_length),
        .nexthdr = IPPROTO_UDP,
        .hop_limit = DEFAULT_TTL,
    };
    __builtin_memcpy(&header.saddr, addresses->source.ip, sizeof(header.saddr));
    __builtin_memcpy(&header.daddr, addresses->destination.ip, sizeof(header.daddr));
    return bpf_skb_store_bytes(packet->skb, ETH_HLEN, &header, sizeof(header),
                               BPF_F_RECOMPUTE_CSUM);
}

static __always_inline __u32 sum_of_ips(const struct addresses *addresses)
{
    __u64 sum = 0;
    for (int word = 0; word < 4; word++)
        sum += (__u64)addresses->source.ip[word] + addresses->destination.ip[word];
    return fold(sum);
}

static __always_inline __u32 sum_of_ports(const struct addresses *addresses, __be16 id)
{
    return fold((__u64)addresses->source.port + addresses->destination.port + id);
}

// Returns whether the UDP checksum is right. It is `false` for a packet that is too long to add up.
static __noinline bool has_valid_checksum(const struct packet *packet, struct scratch *buffer)
{
    if (packet->checksum == 0 || (long)bpf_csum_level(packet->skb, BPF_CSUM_LEVEL_QUERY) >= 0)
        return true;
    __u32 left = sizeof(struct udphdr) + packet->payload_length;
    __u32 sum = fold((__u64)sum_of_ips(&packet->addresses) + bpf_htons(IPPROTO_UDP) + bpf_htons(left));
    // On a virtual link, the sender leaves the checksum unfinished: it covers only the pseudo-header.
    if (packet->checksum == sum)
        return true;
    for (__u32 offset = 0; offset < MAX_CHECKSUM_LENGTH; offset += CHECKSUM_CHUNK) {
        __u64 length = left < CHECKSUM_CHUNK ? left : CHECKSUM_CHUNK;
        barrier_var(length);
        if (length < 1 || length > CHECKSUM_CHUNK)
            return false;
        __builtin_memset(buffer->chunk, 0, CHECKSUM_CHUNK);
        if (bpf_skb_load_bytes(packet->skb, packet->udp_offset + offset, buffer->chunk, length) != 0)
            return false;
        sum = bpf_csum_diff(0, 0, (__be32 *)buffer->chunk, CHECKSUM_CHUNK, sum);
        left -= length;
        if (left == 0)
            return fold(sum) == 0xffff;
    }
    return false;
}

// Updates the UDP checksum for data whose sum has changed (RFC 1624). A packet that arrived with a
// wrong checksum keeps a wrong one.
static __always_inline long update_checksum(const struct packet *packet, __u32 old_sum,
                                            __u32 new_sum, __u64 flags)
{
    __u32 offset = packet->udp_offset + __builtin_offsetof(struct udphdr, check);
    __u32 difference = fold((__u64)new_sum + (old_sum ^ 0xffff));
    return bpf_l4_csum_replace(packet->skb, offset, 0, difference, flags | BPF_F_MARK_MANGLED_0);
}

// Gives the packet new addresses, and sends it. Returns the program's verdict.
static __always_inline int send(const struct packet *packet, const struct addresses *addresses,
                                struct id_change id, struct route *route)
{
    const struct addresses *old = &packet->addresses;
    __be16 ports[2] = { addresses->source.port, addresses->destination.port };
    long error = packet->is_ipv4 ? write_ipv4_header(packet, addresses) :
                                   write_ipv6_header(packet, addresses);
    error |= bpf_skb_store_bytes(packet->skb, packet->udp_offset, ports, sizeof(ports), 0);
    if (id.from != id.to)
        error |= bpf_skb_store_bytes(packet->skb, payload_offset(packet), &id.to, sizeof(id.to), 0);
    error |= update_checksum(packet, sum_of_ips(old), sum_of_ips(addresses), BPF_F_PSEUDO_HDR);
    error |= update_checksum(packet, sum_of_ports(old, id.from), sum_of_ports(addresses, id.to), 0);
    // The helpers fail only for lack of memory. A packet that is half rewritten is of no use.
    if (error != 0)
        return TCX_DROP;
    return bpf_redirect_neigh(route->interface, &route->next_hop, sizeof(route->next_hop), 0);
}
