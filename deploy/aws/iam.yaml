# The instance profiles of cluster.yaml. See docs/deployment.md.
#
#   aws cloudformation deploy --template-file deploy/aws/iam.yaml --stack-name cl-runtime \
#       --capabilities CAPABILITY_NAMED_IAM --parameter-overrides StoreBucket=my-bucket
AWSTemplateFormatVersion: "2010-09-09"
Description: Roles for the head and the workers of a cl-runtime cluster, in this stack's region.

Parameters:
  ClusterName:
    Type: String
    Default: cl-runtime
    Description: The cluster_name of cluster.yaml. The profiles are NAME-head and NAME-worker.
  StoreBucket:
    Type: String
    AllowedPattern: "[a-z0-9.-]{3,63}"
    Description: The bucket of the store and the archive.
  StorePrefix:
    Type: String
    Default: ""
    AllowedPattern: "([^/].*/)?"
    Description: Limits access to keys with this prefix, such as models/.
  DataBucket:
    Type: String
    Default: ""
    Description: A bucket of training data, for reading only.
  ExtraPolicyArn:
    Type: String
    Default: ""
    Description: A managed policy of yours for both roles, such as for MSK, a KMS key or ECR.

Conditions:
  HasDataBucket: !Not [!Equals [!Ref DataBucket, ""]]
  HasExtraPolicy: !Not [!Equals [!Ref ExtraPolicyArn, ""]]

Resources:
  StorePolicy:
    Type: AWS::IAM::ManagedPolicy
    Properties:
      ManagedPolicyName: !Sub ${ClusterName}-store
      Roles: [!Ref HeadRole, !Ref WorkerRole]
      PolicyDocument:
        Version: "2012-10-17"
        Statement:
          - Sid: ReadAndWriteStore
            Effect: Allow
            Action: [s3:GetObject, s3:PutObject, s3:DeleteObject, s3:AbortMultipartUpload]
            Resource: !Sub arn:${AWS::Partition}:s3:::${StoreBucket}/${StorePrefix}*
          # Without ListBucket, S3 answers 403 instead of 404 for a missing key.
          - Sid: ListStore
            Effect: Allow
            Action: s3:ListBucket
            Resource: !Sub arn:${AWS::Partition}:s3:::${StoreBucket}

  DataPolicy:
    Type: AWS::IAM::ManagedPolicy
    Condition: HasDataBucket
    Properties:
      ManagedPolicyName: !Sub ${ClusterName}-data
      Roles: [!Ref HeadRole, !Ref WorkerRole]
      PolicyDocument:
        Version: "2012-10-17"
        Statement:
          - Sid: ReadData
            Effect: Allow
            Action: [s3:GetObject, s3:ListBucket]
            Resource:
              - !Sub arn:${AWS::Partition}:s3:::${DataBucket}
              - !Sub arn:${AWS::Partition}:s3:::${DataBucket}/*

  AutoscalerPolicy:
    Type: AWS::IAM::ManagedPolicy
    Properties:
      ManagedPolicyName: !Sub ${ClusterName}-autoscaler
      Roles: [!Ref HeadRole]
      PolicyDocument:
        Version: "2012-10-17"
        Statement:
          - Sid: ListInstances
            Effect: Allow
            Action: ec2:DescribeInstances
            Resource: "*"
          - Sid: LaunchClusterInstances
            Effect: Allow
            Action: ec2:RunInstances
            Resource: !Sub arn:${AWS::Partition}:ec2:${AWS::Region}:${AWS::AccountId}:instance/*
            Condition:
              StringEquals: {aws:RequestTag/ray-cluster-name: !Ref ClusterName}
          - Sid: UseLaunchResources
            Effect: Allow
            Action: ec2:RunInstances
            Resource:
              - !Sub arn:${AWS::Partition}:ec2:${AWS::Region}::image/*
              - !Sub arn:${AWS::Partition}:ec2:${AWS::Region}:${AWS::AccountId}:key-pair/*
              - !Sub arn:${AWS::Partition}:ec2:${AWS::Region}:${AWS::AccountId}:network-interface/*
              - !Sub arn:${AWS::Partition}:ec2:${AWS::Region}:${AWS::AccountId}:security-group/*
              - !Sub arn:${AWS::Partition}:ec2:${AWS::Region}:${AWS::AccountId}:spot-instances-request/*
              - !Sub arn:${AWS::Partition}:ec2:${AWS::Region}:${AWS::AccountId}:subnet/*
              - !Sub arn:${AWS::Partition}:ec2:${AWS::Region}:${AWS::AccountId}:volume/*
          - Sid: TagAtLaunch
            Effect: Allow
            Action: ec2:CreateTags
            Resource: !Sub arn:${AWS::Partition}:ec2:${AWS::Region}:${AWS::AccountId}:instance/*
            Condition:
              StringEquals: {ec2:CreateAction: RunInstances}
          - Sid: ManageClusterInstances
            Effect: Allow
            Action: [ec2:CreateTags, ec2:TerminateInstances]
            Resource: !Sub arn:${AWS::Partition}:ec2:${AWS::Region}:${AWS::AccountId}:instance/*
            Condition:
              StringEquals: {aws:ResourceTag/ray-cluster-name: !Ref ClusterName}
          - Sid: PassWorkerRole
            Effect: Allow
            Action: iam:PassRole
            Resource: !GetAtt WorkerRole.Arn
            Condition:
              StringEquals: {iam:PassedToService: ec2.amazonaws.com}
          - Sid: ResolveImageId
            Effect: Allow
            Action: ssm:GetParameters
            Resource: !Sub arn:${AWS::Partition}:ssm:${AWS::Region}::parameter/aws/service/deeplearning/*
          # EC2 creates this role at an account's first spot request, as the caller.
          - Sid: CreateSpotServiceRole
            Effect: Allow
            Action: iam:CreateServiceLinkedRole
            Resource: !Sub arn:${AWS::Partition}:iam::${AWS::AccountId}:role/aws-service-role/spot.amazonaws.com/*
            Condition:
              StringEquals: {iam:AWSServiceName: spot.amazonaws.com}

  HeadRole:
    Type: AWS::IAM::Role
    Properties:
      RoleName: !Sub ${ClusterName}-head
      ManagedPolicyArns: !If [HasExtraPolicy, [!Ref ExtraPolicyArn], []]
      AssumeRolePolicyDocument:
        Version: "2012-10-17"
        Statement:
          - {Effect: Allow, Principal: {Service: ec2.amazonaws.com}, Action: sts:AssumeRole}

  WorkerRole:
    Type: AWS::IAM::Role
    Properties:
      RoleName: !Sub ${ClusterName}-worker
      ManagedPolicyArns: !If [HasExtraPolicy, [!Ref ExtraPolicyArn], []]
      AssumeRolePolicyDocument:
        Version: "2012-10-17"
        Statement:
          - {Effect: Allow, Principal: {Service: ec2.amazonaws.com}, Action: sts:AssumeRole}

  HeadProfile:
    Type: AWS::IAM::InstanceProfile
    Properties:
      InstanceProfileName: !Sub ${ClusterName}-head
      Roles: [!Ref HeadRole]

  WorkerProfile:
    Type: AWS::IAM::InstanceProfile
    Properties:
      InstanceProfileName: !Sub ${ClusterName}-worker
      Roles: [!Ref WorkerRole]
