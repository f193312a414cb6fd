// Reads the header of an NTP packet, by the same rules as `wire/ntp.rs`.

#pragma once

#include "packet.h"

#define MODE_SYMMETRIC_ACTIVE 1
#define MODE_SYMMETRIC_PASSIVE 2
#define MODE_CLIENT 3
#define MODE_SERVER 4

struct ntp_header {
    __u8 flags;
    __u8 stratum;
    __u8 unused[22];
    __be64 origin;
    __be64 receive;
    __be64 transmit;
};

// Returns the mode of a packet, or 0 if its version is not one of 1 to 4.
static __always_inline __u8 ntp_mode(const struct ntp_header *header)
{
    __u8 version = header->flags >> 3 & 7;
    return version >= 1 && version <= 4 ? header->flags & 7 : 0;
}

// Copies the header of the packet into `request`, if it is a request. The IDs become the origin
// timestamps that its reply can have.
static __always_inline bool read_ntp_request(const struct packet *packet, struct pending *request)
{
    struct ntp_header *header = (struct ntp_header *)request->message;
    if (!load_payload(packet, 0, header, sizeof(*header)))
        return false;
    __u8 mode = ntp_mode(header);
    bool may_be_interleaved = header->origin != 0 || header->receive != 0;
    request->ids[0] = bpf_be64_to_cpu(header->transmit);
    request->ids[1] = bpf_be64_to_cpu(may_be_interleaved ? header->receive : header->transmit);
    return mode == MODE_CLIENT || mode == MODE_SYMMETRIC_ACTIVE;
}

// Returns whether `reply` answers `request`, and is not a Kiss-o'-Death packet. User space counts
// and logs those.
static __always_inline bool is_ntp_answer(const struct ntp_header *reply,
                                          const struct pending *request)
{
    __u8 request_mode = ntp_mode((const struct ntp_header *)request->message);
    __u8 mode = ntp_mode(reply);
    if (reply->stratum == 0)
        return false;
    return mode == MODE_SERVER ||
           (mode == MODE_SYMMETRIC_PASSIVE && request_mode == MODE_SYMMETRIC_ACTIVE);
}
