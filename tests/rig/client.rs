//! A blocking CSI client, so that tests read as plain steps.

use std::collections::HashMap;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use bowline_csi::csi::proto::*;
use tokio::runtime::Runtime;
use tonic::transport::{Channel, Endpoint};
use tonic::{Code, Response, Status};

pub type Outcome<T = ()> = Result<T, Status>;

#[derive(Clone)]
pub struct Csi {
    pub channel: Channel,
    pub runtime: Arc<Runtime>,
    deadline: Option<Duration>,
    /// Repeats a call until it has an answer, as the real callers do.
    pub insists: bool,
}

/// One call: `call!(csi, controller.create_volume(request))`.
#[macro_export]
macro_rules! call {
    ($csi:expr, identity.$($rest:tt)*) => { $crate::call!(@ $csi, identity_client::IdentityClient, $($rest)*) };
    ($csi:expr, controller.$($rest:tt)*) => { $crate::call!(@ $csi, controller_client::ControllerClient, $($rest)*) };
    ($csi:expr, node.$($rest:tt)*) => { $crate::call!(@ $csi, node_client::NodeClient, $($rest)*) };
    (@ $csi:expr, $module:ident::$client:ident, $method:ident($request:expr)) => {{
let csi = &$csi;
let request = $request;
        let client = || bowline_csi::csi::proto::$module::$client::new(csi.channel.clone());
        csi.until_answered(|| csi.finish(client().$method(csi.request(Clone::clone(&request)))))
    }};
}

impl Csi {
    pub fn new(socket: &Path) -> Self {
        let runtime =
            Arc::new(tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap());
        let endpoint = Endpoint::try_from(format!("unix://{}", socket.display())).unwrap();
        let channel = runtime.block_on(async { endpoint.connect_lazy() });
        Self { channel, runtime, deadline: None, insists: false }
    }

    /// The same client, giving up on each call after `deadline`.
    pub fn impatient(&self, deadline: Duration) -> Self {
        Self { deadline: Some(deadline), insists: false, ..self.clone() }
    }

    pub fn request<T>(&self, message: T) -> tonic::Request<T> {
        let mut request = tonic::Request::new(message);
        request.set_timeout(self.deadline.unwrap_or(Duration::from_secs(600)));
        request
    }

    pub fn finish<T>(&self, call: impl Future<Output = Outcome<Response<T>>>) -> Outcome<T> {
        self.runtime.block_on(call).map(Response::into_inner)
    }

    pub fn until_answered<T>(&self, call: impl Fn() -> Outcome<T>) -> Outcome<T> {
        let is_open = |status: &Status| {
            self.insists && matches!(status.code(), Code::Aborted | Code::Unavailable)
        };
        super::eventually("an answer", || {
            Some(call()).filter(|outcome| !outcome.as_ref().is_err_and(is_open))
        })
    }

    /// Lets the connection answer the server, which it otherwise does only during a call.
    pub fn tend(&self) {
        self.runtime.block_on(async { tokio::time::sleep(Duration::from_millis(1)).await });
    }

    pub fn probe(&self) -> Outcome {
        call!(self, identity.probe(ProbeRequest {})).map(drop)
    }

    pub fn capacity(&self, parameters: &[(&str, &str)]) -> Outcome<GetCapacityResponse> {
        call!(
            self,
            controller.get_capacity(GetCapacityRequest {
                parameters: map(parameters),
                ..Default::default()
            })
        )
    }

    pub fn room(&self, parameters: &[(&str, &str)]) -> u64 {
        self.capacity(parameters).unwrap().available_capacity.try_into().unwrap()
    }

    pub fn list_page(&self, max_entries: i32, token: &str) -> Outcome<ListVolumesResponse> {
        call!(
            self,
            controller
                .list_volumes(ListVolumesRequest { max_entries, starting_token: token.into() })
        )
    }

    /// Each volume's id, and the nodes that it is attached to.
    pub fn list(&self) -> Outcome<HashMap<String, Vec<String>>> {
        let entries = self.list_page(0, "")?.entries.into_iter();
        Ok(entries
            .map(|entry| {
                (entry.volume.unwrap().volume_id, entry.status.unwrap().published_node_ids)
            })
            .collect())
    }
}

pub fn map(pairs: &[(&str, &str)]) -> HashMap<String, String> {
    pairs.iter().map(|(key, value)| (key.to_string(), value.to_string())).collect()
}

pub fn topology(node: &str) -> Topology {
    Topology { segments: map(&[("bowline.csi/node", node)]) }
}
