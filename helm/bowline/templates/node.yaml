{{- /* One DaemonSet for each node set, and one, with the empty name, for all other nodes. */}}
{{- range $setName, $set := set (.Values.nodeSets | default dict | deepCopy) "" (dict "pools" .Values.pools) }}
{{- $kubelet := $set.kubeletDir | default $.Values.node.kubeletDir | clean }}
{{- $pools := dict }}
{{- $places := dict "POOL" list "SHARED_POOL" list "NFS" list "RESERVE" list "REQUIRE_MOUNT" list "KEEP_DELETED" list "HOST_DIR" list }}
{{- $_ := set $places "OVERCOMMIT" (list (include "bowline.text" $.Values.node.overcommit)) }}
{{- range $name, $pool := $set.pools }}
  {{- if $pool }}
    {{- $isOnRootDisk := and (not $pool.nfs) (not $pool.shared) (eq (clean ($pool.path | default "/")) "/var/lib/bowline") }}
    {{- $own := dict "RESERVE" (printf "%s=%s" $name (include "bowline.text" (dig "reserve" (ternary "20%" "256Mi" $isOnRootDisk) $pool))) }}
    {{- with $pool.keepDeleted }}
      {{- $_ := set $own "KEEP_DELETED" (printf "%s=%s" $name .) }}
    {{- end }}
    {{- with $pool.overcommit }}
      {{- $_ := set $own "OVERCOMMIT" (printf "%s=%s" $name (include "bowline.text" .)) }}
    {{- end }}
    {{- with $pool.nfs }}
      {{- $server := ternary (printf "[%s]" (trimAll "[]" .server)) .server (contains ":" .server) }}
      {{- $_ := set $own "SHARED_POOL" (printf "%s=/nfs/%s" $name $name) }}
      {{- $_ := set $own "NFS" (printf "%s=%s:%s?%s" $name $server .export (.options | default list | join "&" | replace "," "&")) }}
    {{- else }}
      {{- $_ := set $pools $name $pool.path }}
      {{- $_ := set $own (ternary "SHARED_POOL" "POOL" ($pool.shared | default false)) (printf "%s=/pools/%s" $name $name) }}
      {{- /* The list cannot spell a path that has ",NAME=" in it, a "~" folder or a space at its end. */}}
      {{- if not (regexMatch `,\s*[\w.-]+\s*=|/~(/|$)|\s$` $pool.path) }}
        {{- $_ := set $own "HOST_DIR" (printf "%s=%s" $name $pool.path) }}
      {{- end }}
      {{- if dig "mountPoint" (not $isOnRootDisk) $pool }}
        {{- $_ := set $own "REQUIRE_MOUNT" $name }}
      {{- end }}
    {{- end }}
    {{- range $setting, $value := $own }}
      {{- $_ := set $places $setting (append (get $places $setting) $value) }}
    {{- end }}
  {{- end }}
{{- end }}
{{- if $places.RESERVE }}
---
apiVersion: apps/v1
kind: DaemonSet
metadata: {{- include "bowline.metadata" (list $ (printf "bowline-node-%s" $setName | trimSuffix "-")) | nindent 2 }}
spec:
  selector:
    matchLabels:
      {{- include "bowline.selector" "node" | nindent 6 }}
      bowline.csi/set: {{ $setName | quote }}
  # Volumes keep working while their plugin is down, so several may restart at once.
  updateStrategy:
    rollingUpdate: {maxUnavailable: 10%}
  template:
    metadata:
      labels:
        {{- include "bowline.selector" "node" | nindent 8 }}
        bowline.csi/set: {{ $setName | quote }}
      annotations:
        kubectl.kubernetes.io/default-container: bowline
    spec:
      automountServiceAccountToken: false
      # So that a refused detach can name the process that is in the way, and exports be mounted in the host's network.
      hostPID: true
      {{- include "bowline.scheduling" (list $ $.Values.node) | nindent 6 }}
      {{- if $.Values.nodeSets }}
      affinity:
        nodeAffinity:
          requiredDuringSchedulingIgnoredDuringExecution:
            nodeSelectorTerms:
              - matchExpressions:
                  - key: {{ $.Values.nodeSetLabel | quote }}
                    operator: {{ empty $setName | ternary "NotIn" "In" }}
                    values: {{ empty $setName | ternary (keys $.Values.nodeSets | sortAlpha) (list $setName) | toJson }}
      {{- end }}
      containers:
        - name: bowline
          {{- include "bowline.image" $ | nindent 10 }}
          args: [node]
          env:
            - {name: BOWLINE_ENDPOINT, value: {{ printf "unix://%s/plugins/bowline.csi/csi.sock" $kubelet | include "bowline.literal" }}}
            - {name: BOWLINE_NODE_ID, valueFrom: {fieldRef: {fieldPath: spec.nodeName}}}
            {{- include "bowline.commonEnv" $ | nindent 12 }}
            - {name: BOWLINE_LISTEN, value: "$(POD_IP):{{ $.Values.node.peerPort }}"}
            {{- range $setting, $values := $places }}
            {{- with $values }}
            - {name: BOWLINE_{{ $setting }}, value: {{ join "," . | include "bowline.literal" }}}
            {{- end }}
            {{- end }}
            {{- with $.Values.node.podCgroup }}
            - {name: BOWLINE_POD_CGROUP, value: {{ include "bowline.literal" . }}}
            {{- end }}
            - {name: BOWLINE_HOST_PID, value: "1"}
            - {name: BOWLINE_MAX_VOLUMES, value: {{ $.Values.node.maxVolumes | quote }}}
            - {name: BOWLINE_MAX_MOVES, value: {{ $.Values.node.maxMoves | quote }}}
            - {name: BOWLINE_TRANSFER_LIMIT, value: {{ include "bowline.text" ($.Values.node.transferLimit | default 0) | quote }}}
          ports:
            - {name: peer, containerPort: {{ $.Values.node.peerPort }}}
            {{- if $.Values.metrics.enabled }}
            - {name: metrics, containerPort: {{ $.Values.metrics.port }}}
            {{- end }}
          resources: {{ $.Values.node.resources | toJson }}
          securityContext: {privileged: true, readOnlyRootFilesystem: true}
          # The default path would make a file in the host's /dev.
          terminationMessagePath: /run/termination-log
          terminationMessagePolicy: FallbackToLogsOnError
          {{- include "bowline.probes" $ | nindent 10 }}
          volumeMounts:
            # Kubelet sends paths of the host, so this one is the same inside and out.
            - {name: kubelet, mountPath: {{ $kubelet | quote }}, mountPropagation: Bidirectional}
            - {name: dev, mountPath: /dev}
            # Some runtimes give even a privileged container a read-only /sys, and devices are set up there.
            - {name: sys, mountPath: /sys}
            - {name: tls, mountPath: /tls, readOnly: true}
            {{- if $places.NFS }}
            # Exports are mounted below this, on the host, so they outlive the pod and a dead one cannot hold up its start.
            - {name: nfs, mountPath: /nfs, mountPropagation: Bidirectional}
            {{- end }}
            {{- range $name, $_ := $pools }}
            - {name: pool-{{ $name }}, mountPath: /pools/{{ $name }}, mountPropagation: HostToContainer}
            {{- end }}
        - name: registrar
          image: {{ $.Values.sidecars.images.registrar | quote }}
          args:
            - --csi-address=/csi/csi.sock
            - {{ printf "--kubelet-registration-path=%s/plugins/bowline.csi/csi.sock" $kubelet | include "bowline.literal" }}
          resources: {{ $.Values.sidecars.resources | toJson }}
          # SELinux keeps an ordinary container from a privileged one's socket.
          securityContext:
            runAsUser: 0
            seLinuxOptions: {type: spc_t}
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: socket, mountPath: /csi}
            - {name: registry, mountPath: /registration}
      volumes:
        - {name: kubelet, hostPath: {path: {{ $kubelet | quote }}, type: Directory}}
        - {name: socket, hostPath: {path: {{ printf "%s/plugins/bowline.csi" $kubelet | quote }}, type: DirectoryOrCreate}}
        - {name: registry, hostPath: {path: {{ printf "%s/plugins_registry" $kubelet | quote }}, type: Directory}}
        - {name: dev, hostPath: {path: /dev, type: Directory}}
        - {name: sys, hostPath: {path: /sys, type: Directory}}
        - name: tls
          secret: {secretName: {{ $.Values.tls.nodeSecret | quote }}, defaultMode: 256}
        {{- if $places.NFS }}
        - {name: nfs, hostPath: {path: /var/lib/bowline-nfs, type: DirectoryOrCreate}}
        {{- end }}
        {{- range $name, $path := $pools }}
        - {name: pool-{{ $name }}, hostPath: {path: {{ $path | quote }}, type: DirectoryOrCreate}}
        {{- end }}
{{- end }}
{{- end }}
