//! `bowline doctor`: each node's self-test, and what only the controller can see.

use std::time::{Duration, SystemTime};

use crate::controller::Controller;
use crate::node::{Finding, Level, Scope, Survey};
use crate::peer::Tls;

const RENEW_WITHIN: Duration = Duration::from_secs(14 * 24 * 3600);

impl Controller {
    pub(super) async fn doctor(&self, tls: Option<&Tls>) -> Vec<Finding> {
        let mut findings = Vec::new();
        for (member, answer) in
            self.registry.ask_all(|member| async move { member.client.self_test().await }).await
        {
            let fix = "see that its plugin runs, that its port is open to the controller, and that \
                both have one CA";
            findings.extend(answer.unwrap_or_else(|error| {
                vec![Finding::new(Level::Fault, member.name(), format!("{error}; {fix}"))]
            }));
        }
        if self.registry.members().is_empty() {
            findings.push(Finding::new(
                Level::Fault,
                "controller",
                "no node plugin runs; look at the DaemonSet's events",
            ));
        }
        let Survey { pools, images, .. } = self.registry.survey(Scope::Ailing).await;
        for pool in pools.into_iter().filter(|pool| pool.space.is_none()) {
            let subject = format!("{}/{}", pool.node, pool.name);
            let is_news = |found: &Finding| {
                found.level != Level::Fault || ![&subject, &pool.node].contains(&&found.subject)
            };
            if let Some(condition) = pool.condition.clone().filter(|_| findings.iter().all(is_news))
            {
                findings.push(Finding::new(Level::Fault, subject, condition.message));
            }
        }
        findings.extend(images.into_iter().filter_map(|image| {
            Some(Finding::new(
                Level::Fault,
                image.full_claim().unwrap_or(image.id.to_string()),
                image.condition?.message,
            ))
        }));
        if let Some(expiry) =
            tls.and_then(Tls::expiry).filter(|expiry| *expiry < SystemTime::now() + RENEW_WITHIN)
        {
            let when = humantime::format_rfc3339_seconds(expiry);
            let message = format!(
                "its certificate ends at {when}; delete both TLS Secrets, and run `helm upgrade`"
            );
            findings.push(Finding::new(Level::Fault, "controller", message));
        }
        findings
    }
}
