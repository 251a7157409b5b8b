{{- define "bowline.certsHook" -}}
{{ include "bowline.metadata" (list (first .) "bowline-certs") }}
annotations:
  helm.sh/hook: pre-install,pre-upgrade
  helm.sh/hook-weight: {{ index . 1 | quote }}
  helm.sh/hook-delete-policy: before-hook-creation,hook-succeeded
{{- end }}

{{- /* The keys are made in the cluster and never rendered, so every render is the same. */}}
{{- if eq .Values.tls.source "generated" }}
apiVersion: v1
kind: ServiceAccount
metadata: {{- include "bowline.certsHook" (list . 0) | nindent 2 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: {{- include "bowline.certsHook" (list . 0) | nindent 2 }}
rules:
  - apiGroups: [""]
    resources: [secrets]
    resourceNames: {{ list .Values.tls.controllerSecret .Values.tls.nodeSecret | toJson }}
    verbs: [get, create, patch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {{- include "bowline.certsHook" (list . 1) | nindent 2 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: bowline-certs}
subjects:
  - {kind: ServiceAccount, name: bowline-certs, namespace: {{ .Release.Namespace | quote }}}
---
apiVersion: batch/v1
kind: Job
metadata: {{- include "bowline.certsHook" (list . 2) | nindent 2 }}
spec:
  template:
    metadata:
      labels: {{- include "bowline.selector" "certs" | nindent 8 }}
    spec:
      serviceAccountName: bowline-certs
      restartPolicy: OnFailure
      {{- include "bowline.scheduling" (list . .Values.controller) | nindent 6 }}
      {{- include "bowline.unprivilegedPod" . | nindent 6 }}
      containers:
        - name: bowline
          {{- include "bowline.image" . | nindent 10 }}
          args: {{ list "certs" "--secrets" .Values.tls.controllerSecret .Values.tls.nodeSecret | toJson }}
          resources: {{ .Values.controller.resources | toJson }}
          {{- include "bowline.unprivileged" . | nindent 10 }}
{{- end }}
