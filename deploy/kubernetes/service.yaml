# The stable address of serving: http://cl-runtime-serve:8000, across restarts of the job.
# It selects the head, which always has a proxy. A worker has one only while it has a replica.
apiVersion: v1
kind: Service
metadata:
  name: cl-runtime-serve
spec:
  selector:
    app.kubernetes.io/instance: cl-runtime
    ray.io/node-type: head
  ports:
    - {name: http, port: 8000, targetPort: 8000}
