# Written by `dsgdam fleet init`. Change the fleet file and run that again.
apiVersion: v1
kind: Namespace
metadata:
  name: dsgdam-local
---
apiVersion: v1
kind: Service
metadata:
  name: peers
  namespace: dsgdam-local
  labels:
    app.kubernetes.io/name: flower-dsgdam
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector:
    app.kubernetes.io/name: flower-dsgdam
  ports:
  - name: peer-7401
    port: 7401
  - name: peer-7402
    port: 7402
  - name: peer-7403
    port: 7403
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: alpha
  namespace: dsgdam-local
  labels:
    app.kubernetes.io/name: flower-dsgdam
spec:
  accessModes:
  - ReadWriteOnce
  resources:
    requests:
      storage: '5Gi'
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: alpha
  namespace: dsgdam-local
  labels:
    app.kubernetes.io/name: flower-dsgdam
spec:
  podSelector:
    matchLabels:
      flower-dsgdam/device: alpha
  policyTypes:
  - Ingress
  - Egress
  ingress:
  - from:
    - podSelector:
        matchLabels:
          flower-dsgdam/device: beta
    ports:
    - protocol: TCP
      port: 7401
  - from:
    - podSelector:
        matchLabels:
          flower-dsgdam/device: gamma
    ports:
    - protocol: TCP
      port: 7401
  egress:
  - to:
    - podSelector:
        matchLabels:
          flower-dsgdam/device: beta
    ports:
    - protocol: TCP
      port: 7402
  - to:
    - podSelector:
        matchLabels:
          flower-dsgdam/device: gamma
    ports:
    - protocol: TCP
      port: 7403
  - to:
    - namespaceSelector:
        matchLabels:
          kubernetes.io/metadata.name: kube-system
    ports:
    - protocol: UDP
      port: 53
    - protocol: TCP
      port: 53
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: alpha
  namespace: dsgdam-local
  labels:
    app.kubernetes.io/name: flower-dsgdam
spec:
  replicas: 1
  strategy:
    type: Recreate
  selector:
    matchLabels:
      app.kubernetes.io/name: flower-dsgdam
      flower-dsgdam/device: alpha
  template:
    metadata:
      labels:
        app.kubernetes.io/name: flower-dsgdam
        flower-dsgdam/device: alpha
    spec:
      hostname: alpha
      subdomain: peers
      nodeSelector:
        kubernetes.io/hostname: alpha
      automountServiceAccountToken: false
      enableServiceLinks: false
      terminationGracePeriodSeconds: 120
      securityContext:
        runAsNonRoot: true
        runAsUser: 1000
        runAsGroup: 1000
        fsGroup: 1000
        seccompProfile:
          type: RuntimeDefault
      containers:
      - name: peer
        image: flower-dsgdam:cpu
        imagePullPolicy: IfNotPresent
        command:
        - dsgdam
        - peer
        - /srv/dsgdam/alpha
        - --out
        - /var/lib/dsgdam/alpha
        - --stay
        ports:
        - name: peer
          containerPort: 7401
        startupProbe:
          exec:
            command:
            - dsgdam
            - status
            - /srv/dsgdam/alpha
            - --health
          periodSeconds: 30
          timeoutSeconds: 25
          failureThreshold: 60
        livenessProbe:
          exec:
            command:
            - dsgdam
            - status
            - /srv/dsgdam/alpha
            - --health
          periodSeconds: 30
          timeoutSeconds: 25
          failureThreshold: 5
        resources:
          requests:
            cpu: '500m'
            memory: '512Mi'
          limits:
            memory: '2048Mi'
        securityContext:
          allowPrivilegeEscalation: false
          readOnlyRootFilesystem: true
          capabilities:
            drop:
            - ALL
        volumeMounts:
        - name: bundle
          mountPath: /srv/dsgdam/alpha
          readOnly: true
        - name: state
          mountPath: /var/lib/dsgdam
        - name: tmp
          mountPath: /tmp
      volumes:
      - name: bundle
        secret:
          secretName: alpha
          defaultMode: 288
      - name: state
        persistentVolumeClaim:
          claimName: alpha
      - name: tmp
        emptyDir: {}
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: beta
  namespace: dsgdam-local
  labels:
    app.kubernetes.io/name: flower-dsgdam
spec:
  accessModes:
  - ReadWriteOnce
  resources:
    requests:
      storage: '5Gi'
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: beta
  namespace: dsgdam-local
  labels:
    app.kubernetes.io/name: flower-dsgdam
spec:
  podSelector:
    matchLabels:
      flower-dsgdam/device: beta
  policyTypes:
  - Ingress
  - Egress
  ingress:
  - from:
    - podSelector:
        matchLabels:
          flower-dsgdam/device: alpha
    ports:
    - protocol: TCP
      port: 7402
  - from:
    - podSelector:
        matchLabels:
          flower-dsgdam/device: gamma
    ports:
    - protocol: TCP
      port: 7402
  egress:
  - to:
    - podSelector:
        matchLabels:
          flower-dsgdam/device: alpha
    ports:
    - protocol: TCP
      port: 7401
  - to:
    - podSelector:
        matchLabels:
          flower-dsgdam/device: gamma
    ports:
    - protocol: TCP
      port: 7403
  - to:
    - namespaceSelector:
        matchLabels:
          kubernetes.io/metadata.name: kube-system
    ports:
    - protocol: UDP
      port: 53
    - protocol: TCP
      port: 53
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: beta
  namespace: dsgdam-local
  labels:
    app.kubernetes.io/name: flower-dsgdam
spec:
  replicas: 1
  strategy:
    type: Recreate
  selector:
    matchLabels:
      app.kubernetes.io/name: flower-dsgdam
      flower-dsgdam/device: beta
  template:
    metadata:
      labels:
        app.kubernetes.io/name: flower-dsgdam
        flower-dsgdam/device: beta
    spec:
      hostname: beta
      subdomain: peers
      nodeSelector:
        kubernetes.io/hostname: beta
      automountServiceAccountToken: false
      enableServiceLinks: false
      terminationGracePeriodSeconds: 120
      securityContext:
        runAsNonRoot: true
        runAsUser: 1000
        runAsGroup: 1000
        fsGroup: 1000
        seccompProfile:
          type: RuntimeDefault
      containers:
      - name: peer
        image: flower-dsgdam:cpu
        imagePullPolicy: IfNotPresent
        command:
        - dsgdam
        - peer
        - /srv/dsgdam/beta
        - --out
        - /var/lib/dsgdam/beta
        - --stay
        ports:
        - name: peer
          containerPort: 7402
        startupProbe:
          exec:
            command:
            - dsgdam
            - status
            - /srv/dsgdam/beta
            - --health
          periodSeconds: 30
          timeoutSeconds: 25
          failureThreshold: 60
        livenessProbe:
          exec:
            command:
            - dsgdam
            - status
            - /srv/dsgdam/beta
            - --health
          periodSeconds: 30
          timeoutSeconds: 25
          failureThreshold: 5
        resources:
          requests:
            cpu: '500m'
            memory: '512Mi'
          limits:
            memory: '2048Mi'
        securityContext:
          allowPrivilegeEscalation: false
          readOnlyRootFilesystem: true
          capabilities:
            drop:
            - ALL
        volumeMounts:
        - name: bundle
          mountPath: /srv/dsgdam/beta
          readOnly: true
        - name: state
          mountPath: /var/lib/dsgdam
        - name: tmp
          mountPath: /tmp
      volumes:
      - name: bundle
        secret:
          secretName: beta
          defaultMode: 288
      - name: state
        persistentVolumeClaim:
          claimName: beta
      - name: tmp
        emptyDir: {}
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: gamma
  namespace: dsgdam-local
  labels:
    app.kubernetes.io/name: flower-dsgdam
spec:
  accessModes:
  - ReadWriteOnce
  resources:
    requests:
      storage: '5Gi'
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: gamma
  namespace: dsgdam-local
  labels:
    app.kubernetes.io/name: flower-dsgdam
spec:
  podSelector:
    matchLabels:
      flower-dsgdam/device: gamma
  policyTypes:
  - Ingress
  - Egress
  ingress:
  - from:
    - podSelector:
        matchLabels:
          flower-dsgdam/device: alpha
    ports:
    - protocol: TCP
      port: 7403
  - from:
    - podSelector:
        matchLabels:
          flower-dsgdam/device: beta
    ports:
    - protocol: TCP
      port: 7403
  egress:
  - to:
    - podSelector:
        matchLabels:
          flower-dsgdam/device: alpha
    ports:
    - protocol: TCP
      port: 7401
  - to:
    - podSelector:
        matchLabels:
          flower-dsgdam/device: beta
    ports:
    - protocol: TCP
      port: 7402
  - to:
    - namespaceSelector:
        matchLabels:
          kubernetes.io/metadata.name: kube-system
    ports:
    - protocol: UDP
      port: 53
    - protocol: TCP
      port: 53
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: gamma
  namespace: dsgdam-local
  labels:
    app.kubernetes.io/name: flower-dsgdam
spec:
  replicas: 1
  strategy:
    type: Recreate
  selector:
    matchLabels:
      app.kubernetes.io/name: flower-dsgdam
      flower-dsgdam/device: gamma
  template:
    metadata:
      labels:
        app.kubernetes.io/name: flower-dsgdam
        flower-dsgdam/device: gamma
    spec:
      hostname: gamma
      subdomain: peers
      nodeSelector:
        kubernetes.io/hostname: gamma
      automountServiceAccountToken: false
      enableServiceLinks: false
      terminationGracePeriodSeconds: 120
      securityContext:
        runAsNonRoot: true
        runAsUser: 1000
        runAsGroup: 1000
        fsGroup: 1000
        seccompProfile:
          type: RuntimeDefault
      containers:
      - name: peer
        image: flower-dsgdam:cpu
        imagePullPolicy: IfNotPresent
        command:
        - dsgdam
        - peer
        - /srv/dsgdam/gamma
        - --out
        - /var/lib/dsgdam/gamma
        - --stay
        ports:
        - name: peer
          containerPort: 7403
        startupProbe:
          exec:
            command:
            - dsgdam
            - status
            - /srv/dsgdam/gamma
            - --health
          periodSeconds: 30
          timeoutSeconds: 25
          failureThreshold: 60
        livenessProbe:
          exec:
            command:
            - dsgdam
            - status
            - /srv/dsgdam/gamma
            - --health
          periodSeconds: 30
          timeoutSeconds: 25
          failureThreshold: 5
        resources:
          requests:
            cpu: '500m'
            memory: '512Mi'
          limits:
            memory: '2048Mi'
        securityContext:
          allowPrivilegeEscalation: false
          readOnlyRootFilesystem: true
          capabilities:
            drop:
            - ALL
        volumeMounts:
        - name: bundle
          mountPath: /srv/dsgdam/gamma
          readOnly: true
        - name: state
          mountPath: /var/lib/dsgdam
        - name: tmp
          mountPath: /tmp
      volumes:
      - name: bundle
        secret:
          secretName: gamma
          defaultMode: 288
      - name: state
        persistentVolumeClaim:
          claimName: gamma
      - name: tmp
        emptyDir: {}
