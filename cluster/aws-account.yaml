AWSTemplateFormatVersion: "2010-09-09"
Description: The bucket and the roles that cluster.yaml needs, once for each account.

Resources:
  Runs:
    Type: AWS::S3::Bucket
    DeletionPolicy: Retain
    UpdateReplacePolicy: Retain
    Properties:
      BucketName: {Fn::Sub: "orchestrator-${AWS::AccountId}"}
      LifecycleConfiguration:
        Rules:
          # A killed save leaves the parts of an upload behind.
          - {Status: Enabled, AbortIncompleteMultipartUpload: {DaysAfterInitiation: 1}}

  WorkerRole:
    Type: AWS::IAM::Role
    Properties:
      AssumeRolePolicyDocument:
        Version: "2012-10-17"
        Statement:
          - {Effect: Allow, Principal: {Service: ec2.amazonaws.com}, Action: "sts:AssumeRole"}
      ManagedPolicyArns: [{Ref: UseRuns}]

  HeadRole:
    Type: AWS::IAM::Role
    Properties:
      AssumeRolePolicyDocument:
        Version: "2012-10-17"
        Statement:
          - {Effect: Allow, Principal: {Service: ec2.amazonaws.com}, Action: "sts:AssumeRole"}
      ManagedPolicyArns: [{Ref: UseRuns}, {Ref: StartWorkers}]

  UseRuns:
    Type: AWS::IAM::ManagedPolicy
    Properties:
      PolicyDocument:
        Version: "2012-10-17"
        Statement:
          - Effect: Allow
            Action: ["s3:ListBucket", "s3:GetObject", "s3:PutObject", "s3:DeleteObject", "s3:AbortMultipartUpload"]
            Resource: [{Fn::GetAtt: [Runs, Arn]}, {Fn::Sub: "${Runs.Arn}/*"}]

  StartWorkers:
    Type: AWS::IAM::ManagedPolicy
    Properties:
      PolicyDocument:
        Version: "2012-10-17"
        Statement:
          - Effect: Allow
            Action: ["ec2:Describe*", "ec2:RunInstances", "ec2:CreateTags"]
            Resource: "*"
          - Effect: Allow
            Action: ["ec2:TerminateInstances", "ec2:StopInstances", "ec2:StartInstances"]
            Resource: "*"
            Condition: {StringLike: {"aws:ResourceTag/ray-cluster-name": "*"}}
          - Effect: Allow
            Action: "iam:PassRole"
            Resource: {Fn::GetAtt: [WorkerRole, Arn]}
          - Effect: Allow
            Action: "iam:CreateServiceLinkedRole"
            Resource: "*"
            Condition: {StringEquals: {"iam:AWSServiceName": spot.amazonaws.com}}
          - Effect: Allow
            Action: "ssm:GetParameters"
            Resource: {Fn::Sub: "arn:${AWS::Partition}:ssm:*::parameter/aws/service/*"}

  WorkerProfile:
    Type: AWS::IAM::InstanceProfile
    Properties: {InstanceProfileName: orchestrator-worker, Roles: [{Ref: WorkerRole}]}

  HeadProfile:
    Type: AWS::IAM::InstanceProfile
    Properties: {InstanceProfileName: orchestrator-head, Roles: [{Ref: HeadRole}]}
