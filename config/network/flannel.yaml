apiVersion: v1
kind: ServiceAccount
metadata:
  name: capkv-network
  namespace: kube-system
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: capkv-network
rules:
- apiGroups: [""]
  resources: [nodes]
  verbs: [get, list, watch]
# Each Node tells the others where its tunnel ends.
- apiGroups: [""]
  resources: [nodes/status]
  verbs: [patch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: capkv-network
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: capkv-network}
subjects:
- {kind: ServiceAccount, namespace: kube-system, name: capkv-network}
---
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: capkv-network
  namespace: kube-system
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: capkv-network
  template:
    metadata:
      labels:
        app.kubernetes.io/name: capkv-network
      annotations:
        # Flannel reads this as a file. Here, unlike in a ConfigMap, an edit restarts it.
        settings: '{"Network": "10.243.0.0/16", "Backend": {"Type": "vxlan", "Port": 9879}}'
    spec:
      serviceAccountName: capkv-network
      priorityClassName: system-node-critical
      hostNetwork: true
      tolerations:
      - operator: Exists
      containers:
      - name: flannel
        image: ghcr.io/flannel-io/flannel:v0.28.11
        args:
        - --kube-subnet-mgr
        - --ip-masq
        - --net-config-path=/etc/flannel/settings
        - --healthz-ip=127.0.0.1
        - --healthz-port=10302
        env:
        - name: NODE_NAME
          valueFrom: {fieldRef: {fieldPath: spec.nodeName}}
        lifecycle:
          # Once the tunnel is up, this has the node's own CNI programs put Pods on it. Only then is the Node ready.
          # The file is in memory, so that a restarted Node is not ready, and gets no traffic, before its Services work.
          postStart:
            exec:
              command:
              - sh
              - -ec
              - |
                until [ -s /run/flannel/subnet.env ]; do sleep 0.2; done
                . /run/flannel/subnet.env
                # Flannel gives the subnet by its first address, which is the gateway's.
                gateway=${FLANNEL_SUBNET%/*}
                subnet=${gateway%.*}.$((${gateway##*.} - 1))/${FLANNEL_SUBNET#*/}
                cat >/run/capkv-network/conflist <<END
                {"cniVersion": "1.0.0", "name": "capkv", "plugins": [
                  {"type": "bridge", "isDefaultGateway": true, "forceAddress": true, "hairpinMode": true, "mtu": $FLANNEL_MTU,
                   "ipam": {"type": "host-local", "subnet": "$subnet", "dataDir": "/run/cni"}},
                  {"type": "portmap", "capabilities": {"portMappings": true}}]}
                END
                ln -sf /run/capkv-network/conflist /etc/cni/net.d/capkv.new
                mv /etc/cni/net.d/capkv.new /etc/cni/net.d/10-capkv.conflist
        readinessProbe:
          httpGet: {host: 127.0.0.1, port: 10302, path: /readyz}
          timeoutSeconds: 5
        resources:
          requests: {cpu: 10m, memory: 32Mi}
        securityContext:
          capabilities: {add: [NET_ADMIN, NET_RAW]}
        terminationMessagePolicy: FallbackToLogsOnError
        volumeMounts:
        - {name: settings, mountPath: /etc/flannel, readOnly: true}
        - {name: state, mountPath: /run/flannel}
        - {name: cni, mountPath: /etc/cni/net.d}
        - {name: cni-file, mountPath: /run/capkv-network}
        - {name: iptables-lock, mountPath: /run/xtables.lock}
      volumes:
      - name: settings
        downwardAPI:
          items:
          - {path: settings, fieldRef: {fieldPath: "metadata.annotations['settings']"}}
      - name: state
        emptyDir: {medium: Memory}
      - name: cni
        hostPath: {path: /etc/cni/net.d, type: DirectoryOrCreate}
      - name: cni-file
        hostPath: {path: /run/capkv-network, type: DirectoryOrCreate}
      - name: iptables-lock
        hostPath: {path: /run/xtables.lock, type: FileOrCreate}
