{{/* Names are fixed, because a cluster has room for only one driver called bowline.csi. */}}

{{- define "bowline.selector" -}}
app.kubernetes.io/name: bowline
app.kubernetes.io/component: {{ . }}
{{- end }}

{{- define "bowline.labels" -}}
app.kubernetes.io/name: bowline
app.kubernetes.io/instance: {{ .Release.Name | quote }}
app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
{{- end }}

{{/* The metadata of a namespaced object. Takes (list $ name). */}}
{{- define "bowline.metadata" -}}
name: {{ index . 1 | quote }}
namespace: {{ (first .).Release.Namespace | quote }}
labels: {{- include "bowline.labels" (first .) | nindent 2 }}
{{- end }}

{{- define "bowline.image" -}}
image: {{ printf "%s:%s" .Values.image.repository (.Values.image.tag | default .Chart.AppVersion) | quote }}
imagePullPolicy: {{ .Values.image.pullPolicy }}
{{- end }}

{{/* Where a pod may run. Takes (list $ .Values.controller) or (list $ .Values.node). */}}
{{- define "bowline.scheduling" -}}
{{- $values := index . 1 -}}
priorityClassName: {{ $values.priorityClassName | quote }}
nodeSelector: {{ merge (dict "kubernetes.io/os" "linux") $values.nodeSelector | toJson }}
tolerations: {{ $values.tolerations | toJson }}
imagePullSecrets: {{ (first .).Values.image.pullSecrets | toJson }}
{{- end }}

{{- define "bowline.unprivilegedPod" -}}
securityContext:
  runAsNonRoot: true
  runAsUser: 65532
  runAsGroup: 65532
  fsGroup: 65532
  seccompProfile: {type: RuntimeDefault}
{{- end }}

{{- define "bowline.unprivileged" -}}
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities: {drop: [ALL]}
{{- end }}

{{/* Settings are variables and not flags, so that `kubectl exec` sees them too. */}}
{{- define "bowline.commonEnv" -}}
- {name: POD_IP, valueFrom: {fieldRef: {fieldPath: status.podIP}}}
{{- if .Values.metrics.enabled }}
- {name: BOWLINE_METRICS_ADDRESS, value: "$(POD_IP):{{ .Values.metrics.port }}"}
{{- end }}
- {name: BOWLINE_TLS_DIR, value: /tls}
- {name: BOWLINE_ATTACH, value: {{ .Values.attach.enabled | quote }}}
- {name: BOWLINE_LOG_FORMAT, value: {{ .Values.log.format }}}
- {name: BOWLINE_LOG_LEVEL, value: {{ .Values.log.level }}}
{{- end }}

{{- define "bowline.probes" -}}
startupProbe:
  exec: {command: [bowline, probe]}
  periodSeconds: 1
  timeoutSeconds: 10
  failureThreshold: 300
livenessProbe:
  exec: {command: [bowline, probe]}
  periodSeconds: 30
  timeoutSeconds: 10
  failureThreshold: 4
{{- end }}

{{/* One of the controller's sidecars, up to its own arguments. Takes (list $ name). */}}
{{- define "bowline.sidecar" -}}
{{- $sidecars := (first .).Values.sidecars -}}
- name: {{ index . 1 }}
  image: {{ get $sidecars.images (index . 1) | quote }}
  resources: {{ $sidecars.resources | toJson }}
  {{- include "bowline.unprivileged" . | nindent 2 }}
  volumeMounts:
    - {name: socket, mountPath: /csi}
  env:
    - {name: NAMESPACE, valueFrom: {fieldRef: {fieldPath: metadata.namespace}}}
    - {name: POD_NAME, valueFrom: {fieldRef: {fieldPath: metadata.name}}}
  args:
    - --csi-address=/csi/csi.sock
    - --leader-election
    - --feature-gates=ReleaseLeaderElectionOnExit=true
    - --kube-api-qps={{ int64 $sidecars.apiQps }}
    - --kube-api-burst={{ int64 $sidecars.apiBurst }}
    {{- if ne (index . 1) "attacher" }}
    - --timeout=2m
    - --retry-interval-max=30s
    {{- end }}
{{- end }}

{{- define "bowline.hasSnapshots" -}}
{{- $enabled := toString .Values.snapshots.enabled -}}
{{- if or (eq $enabled "true") (and (eq $enabled "auto") (.Capabilities.APIVersions.Has "snapshot.storage.k8s.io/v1")) -}}
true
{{- end -}}
{{- end }}

{{/* A value as text. A large number from a values file would otherwise print with an exponent. */}}
{{- define "bowline.text" -}}
{{- if kindIs "string" . }}{{ . }}{{ else if not (kindIs "invalid" .) }}{{ toJson . }}{{ end }}
{{- end }}

{{/* Text for a variable or an argument, in which Kubernetes would expand $(NAME). */}}
{{- define "bowline.literal" -}}
{{ replace "$" "$$" . | quote }}
{{- end }}

{{/* The classes to make, as JSON, with their parameters as text. A null class or parameter is left out. */}}
{{- define "bowline.classes" -}}
{{- $given := .Values.storageClasses | default dict | deepCopy }}
{{- $classes := dict }}
{{- if and .Values.mobility.enabled (not (hasKey $given "bowline-follow")) }}
  {{- $_ := set $given "bowline-follow" dict }}
{{- end }}
{{- range $name, $class := $given }}
  {{- if not (kindIs "invalid" $class) }}
    {{- $parameters := ternary (dict "mobility" "follow") dict (and (eq $name "bowline-follow") (not (empty $.Values.mobility.enabled))) }}
    {{- range $key, $value := $class.parameters }}
      {{- if not (kindIs "invalid" $value) }}
        {{- $_ := set $parameters $key (include "bowline.text" $value) }}
      {{- end }}
    {{- end }}
    {{- $_ := set $classes $name (set $class "parameters" $parameters) }}
  {{- end }}
{{- end }}
{{- toJson $classes }}
{{- end }}
