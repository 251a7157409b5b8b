apiVersion: apps/v1
kind: Deployment
metadata: {{- include "bowline.metadata" (list . "bowline-controller") | nindent 2 }}
spec:
  replicas: {{ .Values.controller.replicas }}
  selector:
    matchLabels: {{- include "bowline.selector" "controller" | nindent 6 }}
  template:
    metadata:
      labels: {{- include "bowline.selector" "controller" | nindent 8 }}
      annotations:
        kubectl.kubernetes.io/default-container: bowline
    spec:
      serviceAccountName: bowline-controller
      {{- include "bowline.scheduling" (list . .Values.controller) | nindent 6 }}
      {{- include "bowline.unprivilegedPod" . | nindent 6 }}
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {{- include "bowline.selector" "controller" | nindent 14 }}
      containers:
        - name: bowline
          {{- include "bowline.image" . | nindent 10 }}
          args: [controller]
          env:
            - {name: BOWLINE_ENDPOINT, value: "unix:///csi/csi.sock"}
            - {name: BOWLINE_MOBILITY, value: {{ .Values.mobility.enabled | quote }}}
            - {name: BOWLINE_HEALTH_INTERVAL, value: {{ .Values.health.interval | quote }}}
            - {name: BOWLINE_EVICT_PODS, value: {{ .Values.health.evictPods | quote }}}
            {{- include "bowline.commonEnv" . | nindent 12 }}
          {{- if .Values.metrics.enabled }}
          ports:
            - {name: metrics, containerPort: {{ .Values.metrics.port }}}
          {{- end }}
          resources: {{ .Values.controller.resources | toJson }}
          {{- include "bowline.unprivileged" . | nindent 10 }}
          {{- include "bowline.probes" . | nindent 10 }}
          volumeMounts:
            - {name: socket, mountPath: /csi}
            - {name: tls, mountPath: /tls, readOnly: true}
        {{- include "bowline.sidecar" (list . "provisioner") | nindent 8 }}
            - --worker-threads={{ int64 .Values.sidecars.workers }}
            # A pod's claim names its node alone, and a claim with no pod leaves the choice to the driver.
            - --strict-topology
            - --immediate-topology=false
            - --extra-create-metadata
            - --enable-capacity
            - --capacity-ownerref-level=2
            - --capacity-threads=8
            - --kube-api-capacity-qps=20
            - --kube-api-capacity-burst=40
        {{- if .Values.attach.enabled }}
        {{- include "bowline.sidecar" (list . "attacher") | nindent 8 }}
            - --worker-threads={{ int64 .Values.sidecars.workers }}
            - --max-entries=1000
            # A move holds its call open, and a failover should not wait out a back-off.
            - --timeout={{ ternary "1h" "2m" .Values.mobility.enabled }}
            - --retry-interval-max=2s
        {{- end }}
        {{- include "bowline.sidecar" (list . "resizer") | nindent 8 }}
            - --workers={{ int64 .Values.sidecars.workers }}
            # Volumes grow while in use, so the resizer need not watch every pod.
            - --handle-volume-inuse-error=false
        {{- if include "bowline.hasSnapshots" . }}
        {{- include "bowline.sidecar" (list . "snapshotter") | nindent 8 }}
            - --worker-threads={{ int64 .Values.sidecars.workers }}
        {{- end }}
        {{- if .Values.snapshots.metadata.enabled }}
        - name: snapshot-metadata
          image: {{ .Values.sidecars.images.snapshotMetadata | quote }}
          args: [--csi-address=/csi/csi.sock, --port=50051, --tls-cert=/tls/tls.crt, --tls-key=/tls/tls.key]
          ports:
            - {name: metadata, containerPort: 50051}
          resources: {{ .Values.sidecars.resources | toJson }}
          {{- include "bowline.unprivileged" . | nindent 10 }}
          volumeMounts:
            - {name: socket, mountPath: /csi}
            - {name: metadata-tls, mountPath: /tls, readOnly: true}
        {{- end }}
      volumes:
        {{- if .Values.snapshots.metadata.enabled }}
        - name: metadata-tls
          secret: {secretName: {{ .Values.snapshots.metadata.tlsSecret | quote }}, defaultMode: 288}
        {{- end }}
        - {name: socket, emptyDir: {}}
        - name: tls
          secret: {secretName: {{ .Values.tls.controllerSecret | quote }}, defaultMode: 288}
