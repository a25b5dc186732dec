{# A machine template cannot be edited, so its name follows from what is in it. #}
{% macro template_name(role, size) -%}
{{ cluster.name }}-{{ role }}-{{ (cluster.image ~ " " ~ size.cores ~ " " ~ size.memory) | sha256(8) }}
{%- endmacro %}

{% macro machine_template(role, size) %}
---
apiVersion: infrastructure.cluster.x-k8s.io/v1alpha1
kind: KubevirtMachineTemplate
metadata: {namespace: "{{ cluster.name }}", name: "{{ template_name(role, size) }}"}
spec:
  template:
    spec:
      virtualMachineBootstrapCheck: {checkStrategy: none}
      virtualMachineTemplate:
        spec:
          runStrategy: Always
          template:
            spec:
              evictionStrategy: External
              domain:
                cpu:
                  cores: {{ size.cores }}
                memory:
                  guest: "{{ size.memory }}"
                devices: {}
              volumes:
              - name: root
                containerDisk: {image: "{{ cluster.image }}"}
{% endmacro %}
---
apiVersion: cluster.x-k8s.io/v1beta2
kind: Cluster
metadata: {namespace: "{{ cluster.name }}", name: "{{ cluster.name }}"}
spec:
  clusterNetwork:
    pods: {cidrBlocks: [10.243.0.0/16]}
    services: {cidrBlocks: [10.95.0.0/16]}
  infrastructureRef: {apiGroup: infrastructure.cluster.x-k8s.io, kind: KubevirtCluster, name: "{{ cluster.name }}"}
  controlPlaneRef: {apiGroup: controlplane.cluster.x-k8s.io, kind: KubeadmControlPlane, name: "{{ cluster.name }}"}
---
apiVersion: infrastructure.cluster.x-k8s.io/v1alpha1
kind: KubevirtCluster
metadata: {namespace: "{{ cluster.name }}", name: "{{ cluster.name }}"}
spec:
  controlPlaneServiceTemplate:
    spec: {type: LoadBalancer}
---
apiVersion: controlplane.cluster.x-k8s.io/v1beta2
kind: KubeadmControlPlane
metadata: {namespace: "{{ cluster.name }}", name: "{{ cluster.name }}"}
spec:
  replicas: {{ cluster.controlPlane.replicas }}
  version: "{{ cluster.version }}"
  machineTemplate:
    spec:
      infrastructureRef:
        apiGroup: infrastructure.cluster.x-k8s.io
        kind: KubevirtMachineTemplate
        name: "{{ template_name('control-plane', cluster.controlPlane) }}"
  kubeadmConfigSpec:
    initConfiguration:
      nodeRegistration: {criSocket: "unix:///run/containerd/containerd.sock"}
{{ machine_template("control-plane", cluster.controlPlane) }}

{% for pool in cluster.pools %}
{% set size = cluster.pools[pool] %}
---
apiVersion: cluster.x-k8s.io/v1beta2
kind: MachineDeployment
metadata: {namespace: "{{ cluster.name }}", name: "{{ cluster.name }}-{{ pool }}"}
spec:
  clusterName: "{{ cluster.name }}"
  replicas: {{ size.replicas }}
  selector:
    matchLabels: {cluster.x-k8s.io/deployment-name: "{{ cluster.name }}-{{ pool }}", cluster.x-k8s.io/cluster-name: "{{ cluster.name }}"}
  template:
    metadata:
      labels: {cluster.x-k8s.io/deployment-name: "{{ cluster.name }}-{{ pool }}", cluster.x-k8s.io/cluster-name: "{{ cluster.name }}"}
    spec:
      clusterName: "{{ cluster.name }}"
      version: "{{ cluster.version }}"
      bootstrap:
        configRef: {apiGroup: bootstrap.cluster.x-k8s.io, kind: KubeadmConfigTemplate, name: "{{ cluster.name }}-{{ pool }}"}
      infrastructureRef:
        apiGroup: infrastructure.cluster.x-k8s.io
        kind: KubevirtMachineTemplate
        name: "{{ template_name(pool, size) }}"
---
apiVersion: bootstrap.cluster.x-k8s.io/v1beta2
kind: KubeadmConfigTemplate
metadata: {namespace: "{{ cluster.name }}", name: "{{ cluster.name }}-{{ pool }}"}
spec:
  template:
    spec:
      joinConfiguration:
        nodeRegistration: {criSocket: "unix:///run/containerd/containerd.sock"}
{{ machine_template(pool, size) }}
{% endfor %}
