{{- if .Values.mobility.enabled }}
{{- if not .Values.attach.enabled }}
  {{- fail "mobility.enabled needs attach.enabled, because it is the attach that moves a volume" }}
{{- end }}
# The controller runs one of these on each node that has volumes which follow their pods, to hold its drain.
apiVersion: v1
kind: PodTemplate
metadata: {{- include "bowline.metadata" (list . "bowline-guard") | nindent 2 }}
template:
  metadata:
    labels: {{- include "bowline.selector" "guard" | nindent 6 }}
  spec:
    automountServiceAccountToken: false
    terminationGracePeriodSeconds: 0
    priorityClassName: {{ .Values.node.priorityClassName | quote }}
    tolerations: [{operator: Exists}]
    imagePullSecrets: {{ .Values.image.pullSecrets | toJson }}
    {{- include "bowline.unprivilegedPod" . | nindent 4 }}
    containers:
      - name: guard
        {{- include "bowline.image" . | nindent 8 }}
        command: [sleep, infinity]
        resources:
          requests: {cpu: 1m, memory: 2Mi}
        {{- include "bowline.unprivileged" . | nindent 8 }}
{{- end }}
