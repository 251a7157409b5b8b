{{- /*
Refuses values that the driver would refuse later, and renders nothing. The schema has checked their types.
Classes are in checks-classes.yaml. Each named check takes (list NAME VALUE), where NAME is for the message.
*/}}

{{- define "bowline.check.time" }}
  {{- $text := include "bowline.text" (index . 1) }}
  {{- if hasSuffix "M" (trim $text) }}
    {{- fail (printf "%s: %q could be minutes or months; write min or months" (first .) $text) }}
  {{- end }}
  {{- $seconds := include "bowline.seconds" $text | float64 }}
  {{- if or (lt $seconds 1.0) (gt $seconds (mulf 366 24 3600)) }}
    {{- $hint := ternary "; to keep nothing, leave it out" "" (hasSuffix ".keepDeleted" (first .)) }}
    {{- fail (printf "%s: %q is not a time from a second to a year, such as 30s, 12h or 7d%s" (first .) $text $hint) }}
  {{- end }}
{{- end }}

{{- define "bowline.check.size" }}
  {{- $text := include "bowline.text" (index . 1) }}
  {{- if regexMatch `^[0-9.]+\s*m$` (trim $text) }}
    {{- fail (printf "%s: %q is ambiguous, because Kubernetes reads m as a thousandth; write M or Mi" (first .) $text) }}
  {{- else if not (include "bowline.bytes" $text) }}
    {{- fail (printf "%s: %q is not a size below 8Ei; write a whole number, or a number and a unit such as 512Mi or 1.5G" (first .) $text) }}
  {{- end }}
{{- end }}

{{- define "bowline.check.reserve" }}
  {{- $text := include "bowline.text" (index . 1) | trim }}
  {{- if not (hasSuffix "%" $text) }}
    {{- include "bowline.check.size" . }}
  {{- else if not (regexMatch `^0*([0-9]{1,2}\.?|[0-9]{0,2}\.[0-9]{1,13})\s*%$` $text) }}
    {{- fail (printf "%s: %q is not a percentage from 0 to below 100, such as 20%%" (first .) $text) }}
  {{- end }}
{{- end }}

{{- define "bowline.check.hostPath" }}
  {{- $path := index . 1 }}
  {{- if has ".." (splitList "/" $path) }}
    {{- fail (printf "%s: Kubernetes refuses the .. in %q; write %s" (first .) $path (clean $path)) }}
  {{- end }}
{{- end }}

{{- define "bowline.check.kubeletDir" }}
  {{- $socket := printf "%s/plugins_registry/bowline.csi-reg.sock" (clean (index . 1)) }}
  {{- if gt (len $socket) 107 }}
    {{- fail (printf "%s: the socket %q would be over Linux's 107 bytes; give kubelet a shorter --root-dir" (first .) $socket) }}
  {{- end }}
{{- end }}

{{- /* As src/block/nfs.rs. Any other option is the kernel's to judge. */}}
{{- define "bowline.check.nfs" }}
  {{- $name := first . }}
  {{- $nfs := index . 1 }}
  {{- if and (contains ":" $nfs.server) (not (regexMatch `^\[?[0-9A-Fa-f]*:[0-9A-Fa-f]*:[0-9A-Fa-f:.]*(%[^\]]+)?\]?$` $nfs.server)) }}
    {{- fail (printf "%s.server: %q is no host name or address; a port goes in options, as port=2049" $name $nfs.server) }}
  {{- end }}
  {{- if hasPrefix "//" $nfs.export }}
    {{- fail (printf "%s.export: %q must start with one slash; write %s" $name $nfs.export (clean $nfs.export)) }}
  {{- end }}
  {{- range regexSplit `[,&]` (join "," $nfs.options) -1 }}
    {{- $option := splitn "=" 2 . }}
    {{- $key := $option._0 | trim | lower }}
    {{- if has $key (list "soft" "softerr") }}
      {{- fail (printf "%s.options: %q drops writes when the server is slow; leave it out" $name .) }}
    {{- else if and (has $key (list "vers" "nfsvers")) (not (has (index $option "_1" | trim) (list "4" "4.1" "4.2"))) }}
      {{- fail (printf "%s.options: %q is not a version that the driver mounts; write vers=4.1 or vers=4.2" $name .) }}
    {{- end }}
  {{- end }}
{{- end }}

{{- define "bowline.check.pools" }}
  {{- $prefix := first . }}
  {{- $owners := dict }}
  {{- range $poolName, $pool := index . 1 }}
  {{- if $pool }}
    {{- $name := printf "%s.%s" $prefix $poolName }}
    {{- if hasKey $pool "reserve" }}
      {{- include "bowline.check.reserve" (list (print $name ".reserve") $pool.reserve) }}
    {{- end }}
    {{- if hasKey $pool "keepDeleted" }}
      {{- include "bowline.check.time" (list (print $name ".keepDeleted") $pool.keepDeleted) }}
    {{- end }}
    {{- $place := "" }}
    {{- with $pool.nfs }}
      {{- include "bowline.check.nfs" (list (print $name ".nfs") .) }}
      {{- $place = printf "%s:%s" (lower .server) (clean .export) }}
    {{- else }}
      {{- include "bowline.check.hostPath" (list (print $name ".path") $pool.path) }}
      {{- $place = clean $pool.path }}
    {{- end }}
    {{- with get $owners $place }}
      {{- fail (printf "%s and %s are both at %q; give each a directory of its own, or set one to null" . $name $place) }}
    {{- end }}
    {{- $_ := set $owners $place $name }}
  {{- end }}
  {{- end }}
{{- end }}

{{- if eq (toString .Values.enabled) "false" }}
  {{- fail "enabled: false does nothing by itself; give the parent chart's dependency `condition: bowline.enabled`" }}
{{- end }}

{{- /* A null removes the default, and these would then be passed on empty. */}}
{{- range list
  "attach.enabled" "mobility.enabled" "health.interval" "health.evictPods" "log.format" "log.level"
  "image.repository" "tls.controllerSecret" "tls.nodeSecret"
  "node.kubeletDir" "node.peerPort" "node.maxVolumes" "node.maxMoves" "node.overcommit"
  "sidecars.apiQps" "sidecars.apiBurst" "sidecars.workers" }}
  {{- if not (hasKey (get $.Values (splitList "." . | first) | default dict) (splitList "." . | last)) }}
    {{- fail (printf "%s cannot be null; leave it out to get the default" .) }}
  {{- end }}
{{- end }}

{{- include "bowline.check.pools" (list "pools" .Values.pools) }}
{{- include "bowline.check.kubeletDir" (list "node.kubeletDir" .Values.node.kubeletDir) }}
{{- range $name, $set := .Values.nodeSets }}
  {{- include "bowline.check.pools" (list (printf "nodeSets.%s.pools" $name) $set.pools) }}
  {{- with $set.kubeletDir }}
    {{- include "bowline.check.kubeletDir" (list (printf "nodeSets.%s.kubeletDir" $name) .) }}
  {{- end }}
{{- end }}

{{- include "bowline.check.time" (list "health.interval" .Values.health.interval) }}
{{- include "bowline.check.size" (list "node.transferLimit" (.Values.node.transferLimit | default 0)) }}

{{- if include "bowline.hasSnapshots" . }}
  {{- $text := include "bowline.text" .Values.snapshots.maxFreeze }}
  {{- $seconds := include "bowline.seconds" $text | float64 }}
  {{- if or (not $seconds) (gt $seconds 3600.0) }}
    {{- fail (printf "snapshots.maxFreeze: %q is not a time above zero and up to 1h, such as 10s or 500ms" $text) }}
  {{- end }}
{{- end }}

{{- if .Values.metrics.enabled }}
  {{- $port := required "metrics.port cannot be null; leave it out to get the default" .Values.metrics.port | int }}
  {{- if eq $port (int .Values.node.peerPort) }}
    {{- fail (printf "metrics.port and node.peerPort are both %d; change one" $port) }}
  {{- else if and .Values.snapshots.metadata.enabled (eq $port 50051) }}
    {{- fail "metrics.port: snapshots.metadata has 50051 in the controller's pod; choose another" }}
  {{- end }}
{{- end }}

{{- with .Values.tls }}
  {{- if and (has .source (list "generated" "certManager")) (eq .controllerSecret .nodeSecret) }}
    {{- fail (printf "tls.controllerSecret and tls.nodeSecret are both %q; each role needs a Secret of its own" .nodeSecret) }}
  {{- else if and (eq .source "certManager") (has "bowline-ca" (list .controllerSecret .nodeSecret)) }}
    {{- fail "tls.controllerSecret and tls.nodeSecret cannot be bowline-ca, which holds the CA; choose another name" }}
  {{- end }}
{{- end }}
