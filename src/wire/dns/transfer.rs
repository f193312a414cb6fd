//! Finds the last of the messages that answer a request. Only a zone transfer has more than one.

use super::{Message, NOERROR, Record, Section};

/// The progress of a response, which may be an AXFR (RFC 5936) or an IXFR (RFC 1995).
pub struct Transfer {
    may_have_many_messages: bool,
    /// The serial number that the client of an IXFR has.
    client_serial: Option<u32>,
    /// The serial number in the first record, which is the zone's current one.
    serial: Option<u32>,
    records: u64,
    /// How many more SOA records with the current serial number are to come.
    remaining_soa_records: u8,
}

impl Transfer {
    pub fn new(request: Message<'_>) -> Self {
        Self {
            may_have_many_messages: request.is_zone_transfer(),
            client_serial: request.records().find_map(Record::serial),
            serial: None,
            records: 0,
            remaining_soa_records: 1,
        }
    }

    /// Returns whether `response` is the last message.
    pub fn handle_response(&mut self, response: Message<'_>) -> bool {
        if !self.may_have_many_messages || response.response_code() != NOERROR {
            return true;
        }
        for record in response.records().filter(|record| record.section == Section::Answer) {
            self.handle_record(record);
        }
        self.records == 0 || self.remaining_soa_records == 0 || self.is_client_up_to_date()
    }

    fn handle_record(&mut self, record: Record<'_>) {
        self.records += 1;
        let Some(serial) = record.serial() else { return };
        if self.records == 1 {
            self.serial = Some(serial);
        } else if self.serial == Some(serial) {
            self.remaining_soa_records = self.remaining_soa_records.saturating_sub(1);
        } else if self.records == 2 {
            // This is an incremental transfer, so the current SOA record appears twice more.
            self.remaining_soa_records = 2;
        }
    }

    /// A client that has the current version, or a newer one, gets nothing but the SOA record.
    fn is_client_up_to_date(&self) -> bool {
        let Some((client, current)) = self.client_serial.zip(self.serial) else { return false };
        // Serial numbers wrap around (RFC 1982).
        self.records == 1 && client.wrapping_sub(current) < 1 << 31
    }
}
