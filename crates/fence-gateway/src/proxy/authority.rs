//! The session's own CA. It can sign only for the gateway's hosts, and its key is never written down.

use anyhow::Result;
use fence_policy::{Peer, PeerPattern};
use parking_lot::Mutex;
use rcgen::{
    BasicConstraints, CertificateParams, CertifiedIssuer, CidrSubnet, DnType,
    ExtendedKeyUsagePurpose, GeneralSubtree, IsCa, KeyPair, KeyUsagePurpose, NameConstraints,
};
use rustls::ServerConfig;
use rustls::pki_types::PrivateKeyDer;
use std::collections::HashMap;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::sync::Arc;
use std::time::{Duration, SystemTime};

const DAY: Duration = Duration::from_secs(24 * 3600);
const MAX_CERTIFICATES: usize = 128;

pub struct Authority {
    issuer: CertifiedIssuer<'static, KeyPair>,
    servers: Mutex<HashMap<String, Arc<ServerConfig>>>,
}

fn named(mut params: CertificateParams, kind: DnType, name: String) -> CertificateParams {
    params.distinguished_name = rcgen::DistinguishedName::new();
    params.distinguished_name.push(kind, name);
    params.not_before = (SystemTime::now() - DAY).into();
    // Some clients refuse a certificate that lasts longer.
    params.not_after = (SystemTime::now() + 390 * DAY).into();
    params
}

fn constraints(hosts: &[PeerPattern]) -> NameConstraints {
    let range = |address: IpAddr, bits| {
        GeneralSubtree::IpAddress(CidrSubnet::from_addr_prefix(address, bits))
    };
    let (mut names, mut addresses) = (Vec::new(), Vec::new());
    for host in hosts {
        match &host.peer {
            Peer::Host(name) | Peer::Below(name) => {
                names.push(GeneralSubtree::DnsName(name.clone()))
            }
            Peer::Range { address, .. } => {
                let address = IpAddr::from(*address).to_canonical();
                addresses.push(range(address, if address.is_ipv4() { 32 } else { 128 }));
                names.extend(
                    address.is_loopback().then(|| GeneralSubtree::DnsName("localhost".into())),
                );
            }
            Peer::Any => {}
        }
    }
    // A kind of name that has no constraint would be free.
    names.extend(names.is_empty().then(|| GeneralSubtree::DnsName("invalid".into())));
    let all = [range(Ipv4Addr::UNSPECIFIED.into(), 0), range(Ipv6Addr::UNSPECIFIED.into(), 0)];
    let excluded_subtrees = if addresses.is_empty() { all.into() } else { Vec::new() };
    NameConstraints { permitted_subtrees: [names, addresses].concat(), excluded_subtrees }
}

impl Authority {
    pub fn new(session: &str, hosts: &[PeerPattern]) -> Result<Self> {
        let mut params = named(
            CertificateParams::default(),
            DnType::CommonName,
            format!("fence session {session}"),
        );
        params.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
        params.key_usages = vec![KeyUsagePurpose::KeyCertSign, KeyUsagePurpose::CrlSign];
        params.name_constraints = Some(constraints(hosts));
        Ok(Self {
            issuer: CertifiedIssuer::self_signed(params, KeyPair::generate()?)?,
            servers: Mutex::default(),
        })
    }

    pub fn certificate(&self) -> String {
        self.issuer.pem()
    }

    pub fn server_for(&self, host: &str) -> Result<Arc<ServerConfig>> {
        let mut servers = self.servers.lock();
        if let Some(known) = servers.get(host) {
            return Ok(known.clone());
        }
        let own = CertificateParams::new([host.trim_matches(['[', ']']).to_owned()])?;
        // GnuTLS would hold a common name against the CA's constraints.
        let (mut params, key) =
            (named(own, DnType::OrganizationName, "fence gateway".into()), KeyPair::generate()?);
        params.is_ca = IsCa::ExplicitNoCa;
        params.key_usages = vec![KeyUsagePurpose::DigitalSignature];
        params.extended_key_usages = vec![ExtendedKeyUsagePurpose::ServerAuth];
        // Python 3.13 insists on it.
        params.use_authority_key_identifier_extension = true;
        let chain = vec![params.signed_by(&key, &self.issuer)?.into()];
        let key = PrivateKeyDer::Pkcs8(key.serialize_der().into());
        let config = ServerConfig::builder_with_provider(super::provider());
        let config = config.with_safe_default_protocol_versions()?;
        let mut config = config.with_no_client_auth().with_single_cert(chain, key)?;
        config.alpn_protocols = vec![b"h2".into(), b"http/1.1".into(), b"http/1.0".into()];
        if servers.len() >= MAX_CERTIFICATES {
            servers.clear();
        }
        Ok(servers.entry(host.into()).or_insert(config.into()).clone())
    }
}
