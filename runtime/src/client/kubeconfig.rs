//! Kubeconfigs: the operator's own files, which are trusted, and those in Secrets, which are not.

use std::path::Path;

use anyhow::{Context, anyhow};
use kube::Config;
use kube::config::{AuthInfo, Cluster, Kubeconfig, KubeconfigError};
use secrecy::ExposeSecret;

use super::calls::Client;
use super::proxy;

/// A real kubeconfig with inline certificates is a few kilobytes.
const MAX_UNTRUSTED_BYTES: usize = 256 * 1024;

/// Connects with the file at `path`; without one, with `$KUBECONFIG`, the Pod's ServiceAccount or
/// `~/.kube/config`, in that order. `server` overrides the address.
pub fn connect(path: Option<&Path>, server: Option<&http::Uri>) -> anyhow::Result<Client> {
    Ok(Client::new(load(path, server)?)?)
}

/// Like [`connect`], to a cluster whose users may store any amount in it.
pub fn connect_to_tenant(path: Option<&Path>, server: Option<&http::Uri>) -> anyhow::Result<Client> {
    Ok(Client::untrusted(load(path, server)?)?)
}

fn load(path: Option<&Path>, server: Option<&http::Uri>) -> anyhow::Result<Config> {
    let in_pod =
        std::env::var_os("KUBERNETES_SERVICE_HOST").is_some() && std::env::var_os("KUBECONFIG").is_none();
    let load = |read: Result<Kubeconfig, _>| {
        read.and_then(|file| resolve(file, server))
            .map_err(|error| anyhow!(describe(error)))
    };
    Ok(match path {
        Some(path) => {
            load(Kubeconfig::read_from(path)).with_context(|| format!("kubeconfig {}", path.display()))?
        }
        None if in_pod => in_cluster(server)?,
        None => load(Kubeconfig::read()).context("not in a Pod, and no --kubeconfig given")?,
    })
}

/// The settings of the file's current context, as kubectl would read them. `server` overrides the address.
pub fn resolve(mut file: Kubeconfig, server: Option<&http::Uri>) -> Result<Config, KubeconfigError> {
    tidy(&mut file);
    let context = file
        .contexts
        .iter()
        .find(|named| Some(&named.name) == file.current_context.as_ref());
    let name = context
        .and_then(|named| named.context.as_ref())
        .map(|context| &context.cluster);
    let cluster = file.clusters.iter().find(|named| Some(&named.name) == name);
    let stated_proxy = cluster.and_then(|named| named.cluster.as_ref()?.proxy_url.clone());

    let mut config = Config::try_from(file)?;
    config.cluster_url = server.cloned().unwrap_or(config.cluster_url);
    let proxy = stated_proxy
        .or_else(|| proxy::from_environment(&config.cluster_url, |name| std::env::var(name).ok()));
    config.proxy_url = proxy
        .map(|url| url.parse())
        .transpose()
        .map_err(KubeconfigError::ParseProxyUrl)?;
    Ok(config)
}

/// In Go an empty text is no setting, and base64 may have line breaks.
fn tidy(file: &mut Kubeconfig) {
    let unwrapped = |text: &str| text.replace(['\r', '\n'], "");
    let (mut texts, mut paths) = (Vec::new(), Vec::new());
    for cluster in file.clusters.iter_mut().flat_map(|named| &mut named.cluster) {
        cluster.certificate_authority_data = cluster.certificate_authority_data.as_deref().map(unwrapped);
        paths.push(&mut cluster.certificate_authority);
        texts.extend([
            &mut cluster.certificate_authority_data,
            &mut cluster.proxy_url,
            &mut cluster.tls_server_name,
        ]);
    }
    for user in file.auth_infos.iter_mut().flat_map(|named| &mut named.auth_info) {
        user.client_certificate_data = user.client_certificate_data.as_deref().map(unwrapped);
        user.client_key_data = user
            .client_key_data
            .take()
            .map(|key| unwrapped(key.expose_secret()).into());
        for secret in [&mut user.client_key_data, &mut user.password, &mut user.token] {
            secret.take_if(|secret| secret.expose_secret().is_empty());
        }
        user.impersonate_groups.take_if(|groups| groups.is_empty());
        paths.extend([
            &mut user.client_certificate,
            &mut user.client_key,
            &mut user.token_file,
        ]);
        texts.extend([
            &mut user.client_certificate_data,
            &mut user.impersonate,
            &mut user.impersonate_uid,
            &mut user.username,
        ]);
    }
    let contexts = file.contexts.iter_mut().flat_map(|named| &mut named.context);
    for text in texts
        .into_iter()
        .chain(contexts.map(|context| &mut context.namespace))
    {
        text.take_if(|text| text.is_empty());
    }
    // kube has put the file's folder before each relative path, and so before an empty one.
    for path in paths {
        path.take_if(|path| path.is_empty() || path.ends_with('/'));
    }
}

/// Connects with a kubeconfig that the operator wrote into a configuration file.
pub fn connect_inline(text: &str) -> anyhow::Result<Client> {
    let config = Kubeconfig::from_yaml(text)
        .and_then(|file| resolve(file, None))
        .map_err(|error| anyhow!(describe(error)));
    Ok(Client::new(config.context("inline kubeconfig")?)?)
}

/// Connects with the Pod's ServiceAccount.
pub fn connect_in_cluster(server: Option<&http::Uri>) -> anyhow::Result<Client> {
    Ok(Client::new(in_cluster(server)?)?)
}

fn in_cluster(server: Option<&http::Uri>) -> anyhow::Result<Config> {
    let mut config = Config::incluster().map_err(|error| anyhow!("no in-cluster credentials: {error}"))?;
    config.cluster_url = server.cloned().unwrap_or(config.cluster_url);
    Ok(config)
}

/// Why a kubeconfig from a Secret is not used. It never quotes a credential.
#[derive(Debug, PartialEq, thiserror::Error)]
pub enum Refusal {
    #[error("it sets `{0}`, which is not allowed; give an inline token or certificate instead")]
    Field(&'static str),
    #[error("{0}")]
    Invalid(String),
}

/// Rebuilds a kubeconfig from its inline fields. kube would otherwise run the programs that it names,
/// and send the files that it names, such as our own token, to its server.
pub fn untrusted(bytes: &[u8]) -> Result<Config, Refusal> {
    let invalid = |cause: &str| Refusal::Invalid(cause.to_owned());
    if bytes.len() > MAX_UNTRUSTED_BYTES {
        return Err(invalid("it is larger than 256 KiB"));
    }
    let text = crate::yaml::decode(bytes).map_err(|error| invalid(&error.to_string()))?;
    crate::yaml::check_size(&text).map_err(|error| invalid(&error.to_string()))?;
    let mut file = Kubeconfig::from_yaml(&text).map_err(|error| invalid(&describe(error)))?;
    tidy(&mut file);

    let current = file.current_context.clone().filter(|name| !name.is_empty());
    let current = current.ok_or_else(|| invalid("it has no current-context"))?;
    let context = file
        .contexts
        .iter()
        .find(|context| context.name == current)
        .and_then(|named| named.context.clone());
    let context = context.ok_or_else(|| invalid("its current-context names no context"))?;
    file.clusters.retain(|cluster| cluster.name == context.cluster);
    file.auth_infos
        .retain(|user| Some(&user.name) == context.user.as_ref());
    if file.auth_infos.is_empty() {
        return Err(invalid("its current context names no user"));
    }
    for entry in &mut file.clusters {
        entry.cluster = entry.cluster.take().map(inline_cluster).transpose()?;
    }
    for entry in &mut file.auth_infos {
        entry.auth_info = entry.auth_info.take().map(inline_user).transpose()?;
    }
    resolve(file, None).map_err(|error| invalid(&describe(error)))
}

fn inline_cluster(cluster: Cluster) -> Result<Cluster, Refusal> {
    refuse([
        ("certificate-authority", cluster.certificate_authority.is_some()),
        ("proxy-url", cluster.proxy_url.is_some()),
        (
            "insecure-skip-tls-verify",
            cluster.insecure_skip_tls_verify == Some(true),
        ),
    ])?;
    if !cluster
        .server
        .as_deref()
        .is_some_and(|server| server.starts_with("https://") && !server.contains('@'))
    {
        return Err(Refusal::Invalid(
            "its server must be an https:// URL without a user name".into(),
        ));
    }
    Ok(Cluster {
        server: cluster.server,
        certificate_authority_data: cluster.certificate_authority_data,
        tls_server_name: cluster.tls_server_name,
        ..Cluster::default()
    })
}

fn inline_user(user: AuthInfo) -> Result<AuthInfo, Refusal> {
    refuse([
        ("exec", user.exec.is_some()),
        ("auth-provider", user.auth_provider.is_some()),
        ("tokenFile", user.token_file.is_some()),
        ("client-certificate", user.client_certificate.is_some()),
        ("client-key", user.client_key.is_some()),
        ("username", user.username.is_some()),
        ("as", user.impersonate.is_some()),
        ("as-uid", user.impersonate_uid.is_some()),
        ("as-groups", user.impersonate_groups.is_some()),
        (
            "as-user-extra",
            user.impersonate_user_extra
                .as_ref()
                .is_some_and(|extra| !extra.is_empty()),
        ),
    ])?;
    Ok(AuthInfo {
        token: user.token,
        client_certificate_data: user.client_certificate_data,
        client_key_data: user.client_key_data,
        ..AuthInfo::default()
    })
}

fn refuse<const N: usize>(fields: [(&'static str, bool); N]) -> Result<(), Refusal> {
    fields
        .into_iter()
        .find(|(_, is_set)| *is_set)
        .map_or(Ok(()), |(field, _)| Err(Refusal::Field(field)))
}

/// The parser's own message quotes the lines around the fault, which may hold a token.
pub fn describe(error: KubeconfigError) -> String {
    match error {
        KubeconfigError::Parse(error) => match error.location() {
            Some(at) => format!(
                "it is not a valid kubeconfig at line {}, column {}",
                at.line(),
                at.column()
            ),
            None => "it is not a valid kubeconfig".into(),
        },
        KubeconfigError::ReadConfig(error, _) => format!("cannot read it: {error}"),
        other => other.to_string(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn kubeconfig(cluster: &str, user: &str) -> String {
        format!(
            "current-context: c\n\
             contexts: [{{name: c, context: {{cluster: k, user: u, namespace: vms}}}}]\n\
             clusters: [{{name: k, cluster: {{server: 'https://127.0.0.1:1', {cluster}}}}}]\n\
             users: [{{name: other, user: {{exec: {{command: x}}}}}}, {{name: u, user: {{token: hush, {user}}}}}]\n"
        )
    }

    #[test]
    fn inline_credentials_are_accepted_however_the_file_was_saved() {
        let plain = kubeconfig("tls-server-name: api", "");
        for text in [
            plain.replace('\n', "\r\n"),
            format!("\u{feff}{plain}"),
            format!("---\n# note\n{plain}"),
            plain,
        ] {
            let config = untrusted(text.as_bytes()).unwrap();
            assert_eq!(
                (
                    config.default_namespace.as_str(),
                    config.tls_server_name.as_deref()
                ),
                ("vms", Some("api"))
            );
            assert!(config.auth_info.token.is_some());
        }
    }

    #[test]
    fn empty_settings_wrapped_base64_and_utf_16_are_read_as_kubectl_reads_them() {
        let cluster = r#"proxy-url: '', certificate-authority: '', certificate-authority-data: "YW\r\nJj\n""#;
        let text = kubeconfig(
            cluster,
            "client-key: '', tokenFile: '', as: '', client-key-data: ''",
        );
        let utf_16: Vec<u8> = format!("\u{feff}{text}")
            .encode_utf16()
            .flat_map(u16::to_le_bytes)
            .collect();
        for bytes in [text.as_bytes(), &utf_16] {
            let config = untrusted(bytes).unwrap();
            assert!(config.proxy_url.is_none() && config.root_cert.is_some());
            assert!(config.auth_info.client_key_data.is_none() && config.auth_info.token.is_some());
        }
    }

    #[test]
    fn programs_files_and_detours_are_refused_by_name() {
        for (cluster, user) in [
            ("", "exec: {command: x}"),
            ("", "auth-provider: {name: gcp, config: {}}"),
            ("", "tokenFile: x"),
            ("", "client-certificate: x"),
            ("", "client-key: x"),
            ("", "as: x"),
            ("certificate-authority: x", ""),
            ("proxy-url: 'http://127.0.0.1:1'", ""),
            ("insecure-skip-tls-verify: true", ""),
        ] {
            let refusal = untrusted(kubeconfig(cluster, user).as_bytes())
                .unwrap_err()
                .to_string();
            let field = format!("{cluster}{user}");
            assert!(
                refusal.contains(&format!("`{}`", field.split(':').next().unwrap())),
                "{refusal}"
            );
        }
    }

    #[test]
    fn a_broken_file_is_explained_without_being_quoted() {
        let good = kubeconfig("", "");
        for (text, cause) in [
            (good.replace("hush,", "hush: ["), "line 4"),
            (good.replace("https", "http"), "https://"),
            (good.replace("user: u", "user: nobody"), "no user"),
            (String::new(), "current-context"),
            ("#".repeat(300_000), "256 KiB"),
        ] {
            let refusal = untrusted(text.as_bytes()).unwrap_err().to_string();
            assert!(refusal.contains(cause) && !refusal.contains("hush"), "{refusal}");
        }
    }

    #[test]
    fn fuzz_kubeconfig_urls() {
        crate::install_crypto();
        let runtime = tokio::runtime::Builder::new_current_thread().build().unwrap();
        let _inside = runtime.enter();
        let request = "/api/v1/nodes?limit=1".parse().unwrap();
        capkv_fuzz::run(
            &["https://api.test:6443/k8s/c-1/?a=b", "https://[2001:db8::1]:6443"],
            |input| {
                let server = serde_json::json!(String::from_utf8_lossy(input)).to_string();
                let text = kubeconfig("certificate-authority-data: YQ==", "")
                    .replace("'https://127.0.0.1:1'", &server);
                let Ok(config) = untrusted(text.as_bytes()) else {
                    return false;
                };
                let server = config.cluster_url.clone();
                proxy::from_environment(&server, |_| Some("http://proxy.test,.test,2001:db8::/32".into()));
                // No request is made.
                drop(Client::untrusted(config));
                crate::client::url::join(&server, &request).is_ok_and(|url| {
                    assert_eq!(
                        (url.scheme_str(), url.authority()),
                        (Some("https"), server.authority())
                    );
                    true
                })
            },
        );
    }

    #[test]
    fn fuzz_kubeconfigs() {
        crate::install_crypto();
        let runtime = tokio::runtime::Builder::new_current_thread().build().unwrap();
        let _inside = runtime.enter();
        // Splices bring the unused user's fields into the one that counts.
        let tempting = kubeconfig("certificate-authority-data: YQ==, tls-server-name: api", "")
            .replace("exec:", "tokenFile: x, as: y, exec:");
        let block = "current-context: c\ncontexts:\n- name: c\n  context:\n    cluster: k\n    user: u\nclusters:\n- name: k\n  cluster:\n    \
                     server: https://127.0.0.1:1\n    certificate-authority-data: YQ==\nusers:\n- name: u\n  user:\n    token: hush\n";
        capkv_fuzz::run(&[&tempting, block], |input| {
            let Ok(config) = untrusted(input) else {
                return false;
            };
            let user = &config.auth_info;
            assert!(user.exec.is_none() && user.token_file.is_none() && user.impersonate.is_none());
            assert!(config.cluster_url.scheme_str() == Some("https") && !config.accept_invalid_certs);
            // No request is made.
            drop(Client::untrusted(config));
            true
        });
    }
}
