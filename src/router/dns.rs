//! Finds the route for a DNS query: by the longest zone that holds its name, and then by its type
//! and its client. The cost depends on the number of labels in the name, not on the number of
//! zones.

use std::{net::IpAddr, sync::Arc};

use foldhash::HashMap;
use smallvec::SmallVec;

use super::{compile::Compiler, contexts::Position, pools::PoolIndex};
use crate::{
    config::{self, FixedAnswer, Networks, OneOrMany, RecordType, Rules, Zone},
    session::RouteId,
    wire::dns::{self, MAX_NAME_LENGTH, Message},
};

/// The compiled routes of a dns listener.
pub struct DnsRouter {
    /// The routes, in the order of the config.
    routes: Vec<DnsRoute>,
    /// For each zone in wire format, the indices of its routes in the order in which they are
    /// tried.
    by_zone: HashMap<Box<[u8]>, SmallVec<[usize; 1]>>,
    /// The listener's own rules, for the queries that match no route.
    default: DnsRoute,
}

pub struct DnsRoute {
    pub action: DnsAction,
    pub id: RouteId,
    query_types: Option<OneOrMany<RecordType>>,
    clients: Option<Networks>,
}

pub enum DnsAction {
    Forward(PoolIndex),
    Answer(Arc<OneOrMany<FixedAnswer>>),
    /// The listener has neither a pool nor an answer.
    None,
}

impl DnsRouter {
    /// `position`, `rules` and `id` are the listener's own.
    pub(super) fn new(
        compiler: Compiler<'_>,
        position: &Position,
        rules: &Rules,
        id: RouteId,
    ) -> Self {
        let listener = compiler.listener;
        let configs =
            if listener.protocol == config::Protocol::Dns { &listener.routes[..] } else { &[] };
        let default = DnsRoute::new(compiler, rules, id);
        let routes = configs.iter().enumerate().map(|(index, route)| {
            let rules = route.rules.inheriting_from(rules);
            let id =
                compiler.contexts.add(&position.of_route(index, route), &rules, compiler.inputs);
            DnsRoute {
                query_types: route.query_type.clone(),
                clients: route.client.clone(),
                ..DnsRoute::new(compiler, &rules, id)
            }
        });

        // Within a zone, the routes with a condition are tried before those that take every query.
        let mut order: Vec<_> = configs.iter().enumerate().collect();
        order.sort_by_key(|(_, route)| !route.has_conditions());
        let mut by_zone = HashMap::<_, SmallVec<_>>::default();
        for (index, route) in order {
            for zone in zones_of(route, compiler) {
                let indices = by_zone.entry(zone.into_boxed_slice()).or_default();
                if indices.last() != Some(&index) {
                    indices.push(index);
                }
            }
        }
        Self { routes: routes.collect(), by_zone, default }
    }

    #[inline]
    pub fn find(&self, query: Message<'_>, client: IpAddr) -> &DnsRoute {
        if self.routes.is_empty() {
            return &self.default;
        }
        self.find_by_zone(query, client).unwrap_or(&self.default)
    }

    fn find_by_zone(&self, query: Message<'_>, client: IpAddr) -> Option<&DnsRoute> {
        // A message without a question counts as one for the root.
        let mut name =
            SmallVec::<[u8; MAX_NAME_LENGTH + 1]>::from_slice(query.name().unwrap_or(ROOT));
        name.make_ascii_lowercase();
        let zones = dns::name_and_ancestors(&name).filter_map(|zone| self.by_zone.get(zone));
        let mut routes = zones.flatten().map(|&index| &self.routes[index]);
        routes.find(|route| route.matches(query, client))
    }
}

impl DnsRoute {
    /// Returns a route without conditions.
    fn new(compiler: Compiler<'_>, rules: &Rules, id: RouteId) -> Self {
        let pool = rules.pool.as_ref().and_then(|name| compiler.pools.index_of(name));
        let action = match (&rules.answer, pool) {
            (Some(answer), _) => DnsAction::Answer(answer.clone()),
            (None, Some(pool)) => DnsAction::Forward(pool),
            (None, None) => DnsAction::None,
        };
        Self { action, id, query_types: None, clients: None }
    }

    fn matches(&self, query: Message<'_>, client: IpAddr) -> bool {
        let has_type = |types: &OneOrMany<RecordType>| {
            query.record_type().is_some_and(|asked| types.contains(&RecordType(asked)))
        };
        self.query_types.as_ref().is_none_or(has_type)
            && self.clients.as_ref().is_none_or(|networks| networks.contains(client))
    }
}

/// Returns the zones of `route` in wire format. A route that names none is for the root.
fn zones_of(route: &config::Route, compiler: Compiler<'_>) -> Vec<Vec<u8>> {
    if route.zone.is_none() && route.zones_from.is_none() {
        return vec![ROOT.to_vec()];
    }
    let written = route.zone.as_deref().unwrap_or_default();
    let file = route.zones_from.as_ref().and_then(|file| compiler.inputs.zone_lists.get(file));
    let zones = written.iter().chain(file.into_iter().flat_map(|zones| zones.iter()));
    zones.map(|Zone(name)| dns::encode_name(name.labels())).collect()
}

const ROOT: &[u8] = &[0];
