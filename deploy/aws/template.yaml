AWSTemplateFormatVersion: "2010-09-09"
Description: >-
  One region of a spot-supervisor deployment: a network and an event queue, and in the first
  region the bucket, the identities and, if asked, the daemon's machine. See docs/aws.md.

Parameters:
  Deployment:
    Type: String
    Description: The same as `name` in the daemon's configuration.
    AllowedPattern: "[a-z][a-z0-9-]{0,39}"
  FirstRegion:
    Type: String
    Description: Say false in every region but one. The bucket and the identities are made once.
    AllowedValues: ["true", "false"]
    Default: "true"
  Zones:
    Type: String
    Description: How many of the region's zones to use. More zones give more spot pools.
    AllowedValues: ["2", "3", "4", "5", "6"]
    Default: "3"
  AddressRange:
    Type: String
    Description: The network's private addresses, as a /16.
    AllowedPattern: '\d+\.\d+\.0\.0/16'
    Default: 10.84.0.0/16
  JobPolicyArn:
    Type: String
    Description: Optional. A managed policy with whatever else jobs need, such as their data.
    Default: ""
  ControllerBucket:
    Type: String
    Description: Optional. A name for a new bucket. With it, the stack runs the daemon on a machine.
    AllowedPattern: "([a-z0-9][a-z0-9-]{1,61}[a-z0-9])?"
    Default: ""
  ControllerType:
    Type: String
    Description: That machine's x86 instance type. With none, the machine goes and its bucket stays.
    Default: t3.medium
  OpenGateway:
    Type: String
    Description: Whether that machine opens port 8471 to all, for `supervisorctl ssh` and services' endpoints. See docs/shell.md.
    AllowedValues: ["true", "false"]
    Default: "false"
  UntrustedHosts:
    Type: String
    Description: Whether to make the role for machines on Vast.ai. See docs/untrusted-hosts.md.
    AllowedValues: ["true", "false"]
    Default: "false"

Conditions:
  IsFirstRegion: !Equals [!Ref FirstRegion, "true"]
  HasControllerBucket: !And [!Condition IsFirstRegion, !Not [!Equals [!Ref ControllerBucket, ""]]]
  HasController: !And [!Condition HasControllerBucket, !Not [!Equals [!Ref ControllerType, none]]]
  HasGateway: !And [!Condition HasController, !Equals [!Ref OpenGateway, "true"]]
  HasUntrustedHosts: !And [!Condition IsFirstRegion, !Equals [!Ref UntrustedHosts, "true"]]
  HasJobPolicy: !Not [!Equals [!Ref JobPolicyArn, ""]]
  HasZone6: !Equals [!Ref Zones, "6"]
  HasZone5: !Or [!Equals [!Ref Zones, "5"], !Condition HasZone6]
  HasZone4: !Or [!Equals [!Ref Zones, "4"], !Condition HasZone5]
  HasZone3: !Or [!Equals [!Ref Zones, "3"], !Condition HasZone4]

Resources:
  # It outlives the stack, because it holds the checkpoints and the results.
  Bucket:
    Type: AWS::S3::Bucket
    Condition: IsFirstRegion
    DeletionPolicy: RetainExceptOnCreate
    UpdateReplacePolicy: Retain
    Properties:
      PublicAccessBlockConfiguration:
        BlockPublicAcls: true
        BlockPublicPolicy: true
        IgnorePublicAcls: true
        RestrictPublicBuckets: true
      LifecycleConfiguration:
        Rules:
          - Id: uploads-cut-short-by-eviction
            Status: Enabled
            AbortIncompleteMultipartUpload: {DaysAfterInitiation: 2}
  BucketPolicy:
    Type: AWS::S3::BucketPolicy
    Condition: IsFirstRegion
    Properties:
      Bucket: !Ref Bucket
      PolicyDocument:
        Version: "2012-10-17"
        Statement:
          - Effect: Deny
            Principal: "*"
            Action: s3:*
            Resource: [!GetAtt Bucket.Arn, !Sub "${Bucket.Arn}/*"]
            Condition: {Bool: {"aws:SecureTransport": "false"}}

  # A machine removes itself by shutting down, so it needs nothing from EC2.
  WorkerRole:
    Type: AWS::IAM::Role
    Condition: IsFirstRegion
    Properties:
      AssumeRolePolicyDocument:
        Version: "2012-10-17"
        Statement:
          - {Effect: Allow, Principal: {Service: ec2.amazonaws.com}, Action: "sts:AssumeRole"}
      ManagedPolicyArns: !If [HasJobPolicy, [!Ref JobPolicyArn], !Ref AWS::NoValue]
      Policies:
        - PolicyName: bucket
          PolicyDocument:
            Version: "2012-10-17"
            Statement:
              - Sid: Read
                Effect: Allow
                Action: [s3:ListBucket, s3:GetObject]
                Resource: [!GetAtt Bucket.Arn, !Sub "${Bucket.Arn}/*"]
              - Sid: WriteReportsAndResults
                Effect: Allow
                Action: [s3:PutObject, s3:DeleteObject, s3:AbortMultipartUpload]
                Resource:
                  - !Sub "${Bucket.Arn}/heartbeats/*"
                  - !Sub "${Bucket.Arn}/inbox/*"
                  - !Sub "${Bucket.Arn}/jobs/*"
  WorkerProfile:
    Type: AWS::IAM::InstanceProfile
    Condition: IsFirstRegion
    Properties:
      InstanceProfileName: !Sub spot-supervisor-${Deployment}-worker
      Roles: [!Ref WorkerRole]

  # The most that any such machine may do. The daemon narrows each session to one job and machine.
  UntrustedHostRole:
    Type: AWS::IAM::Role
    Condition: HasUntrustedHosts
    Properties:
      RoleName: !Sub spot-supervisor-${Deployment}-hosts
      MaxSessionDuration: 43200
      AssumeRolePolicyDocument:
        Version: "2012-10-17"
        Statement:
          - Effect: Allow
            Principal: {AWS: !Sub "arn:${AWS::Partition}:iam::${AWS::AccountId}:root"}
            Action: sts:AssumeRole
      ManagedPolicyArns: !If [HasJobPolicy, [!Ref JobPolicyArn], !Ref AWS::NoValue]
      Policies:
        - PolicyName: bucket
          PolicyDocument:
            Version: "2012-10-17"
            Statement:
              - Sid: Read
                Effect: Allow
                Action: [s3:ListBucket, s3:GetObject]
                Resource: [!GetAtt Bucket.Arn, !Sub "${Bucket.Arn}/*"]
              - Sid: WriteReportsAndResults
                Effect: Allow
                Action: [s3:PutObject, s3:DeleteObject, s3:AbortMultipartUpload]
                Resource:
                  - !Sub "${Bucket.Arn}/heartbeats/*"
                  - !Sub "${Bucket.Arn}/inbox/*"
                  - !Sub "${Bucket.Arn}/jobs/*/checkpoints/*"
                  - !Sub "${Bucket.Arn}/jobs/*/logs/*"
                  - !Sub "${Bucket.Arn}/jobs/*/metrics/*"
                  - !Sub "${Bucket.Arn}/jobs/*/visits/*/runs/*"
                  - !Sub "${Bucket.Arn}/jobs/doctor/*"  # for `doctor --launch`

  ControllerPolicy:
    Type: AWS::IAM::ManagedPolicy
    Condition: IsFirstRegion
    Properties:
      PolicyDocument:
        Version: "2012-10-17"
        Statement:
          - Sid: Bucket
            Effect: Allow
            Action:
              - s3:AbortMultipartUpload
              - s3:DeleteObject
              - s3:GetObject
              - s3:ListBucket
              - s3:PutObject
            Resource: [!GetAtt Bucket.Arn, !Sub "${Bucket.Arn}/*"]
          - Sid: Look
            Effect: Allow
            Action:
              - ec2:DescribeCapacityReservations
              - ec2:DescribeImages
              - ec2:DescribeInstanceTypeOfferings
              - ec2:DescribeInstanceTypes
              - ec2:DescribeInstances
              - ec2:DescribePlacementGroups
              - ec2:DescribeSecurityGroups
              - ec2:DescribeSpotPriceHistory
              - ec2:DescribeSubnets
              - ec2:GetSpotPlacementScores
              - pricing:GetProducts
              - servicequotas:GetServiceQuota
            Resource: "*"
          - Sid: FindPublicImages
            Effect: Allow
            Action: ssm:GetParameter
            Resource: !Sub arn:${AWS::Partition}:ssm:*::parameter/aws/service/*
          - Sid: LaunchFromAnyImage
            Effect: Allow
            Action: ec2:RunInstances
            Resource:
              - !Sub arn:${AWS::Partition}:ec2:*::image/*
              - !Sub arn:${AWS::Partition}:ec2:*::snapshot/*
              - !Sub arn:${AWS::Partition}:ec2:*:${AWS::AccountId}:spot-instances-request/*
          - Sid: LaunchIntoReservationsAndGroups
            Effect: Allow
            Action: ec2:RunInstances
            Resource:
              - !Sub arn:${AWS::Partition}:ec2:*:*:capacity-reservation/*
              - !Sub arn:${AWS::Partition}:ec2:*:*:placement-group/*
          - Sid: KeepGangsTogether
            Effect: Allow
            Action: [ec2:CreatePlacementGroup, ec2:DeletePlacementGroup]
            Resource: !Sub arn:${AWS::Partition}:ec2:*:${AWS::AccountId}:placement-group/spot-supervisor-${Deployment}-*
          - Sid: TagNewGroups
            Effect: Allow
            Action: ec2:CreateTags
            Resource: !Sub arn:${AWS::Partition}:ec2:*:${AWS::AccountId}:placement-group/*
            Condition:
              StringEquals: {"ec2:CreateAction": CreatePlacementGroup}
          - Sid: LaunchIntoOurNetwork
            Effect: Allow
            Action: ec2:RunInstances
            Resource:
              - !Sub arn:${AWS::Partition}:ec2:*:*:security-group/*
              - !Sub arn:${AWS::Partition}:ec2:*:*:subnet/*
            Condition:
              StringEquals: {"aws:ResourceTag/spot-supervisor-deployment": !Ref Deployment}
          - Sid: LaunchWithOurTag
            Effect: Allow
            Action: ec2:RunInstances
            Resource:
              - !Sub arn:${AWS::Partition}:ec2:*:${AWS::AccountId}:instance/*
              - !Sub arn:${AWS::Partition}:ec2:*:${AWS::AccountId}:network-interface/*
              - !Sub arn:${AWS::Partition}:ec2:*:${AWS::AccountId}:volume/*
            Condition:
              StringEquals: {"aws:RequestTag/spot-supervisor-deployment": !Ref Deployment}
          # Without these two, where the default EBS key is the account's own, a launch is accepted
          # and its machine then dies.
          - Sid: EncryptDisks
            Effect: Allow
            Action:
              - kms:Decrypt
              - kms:DescribeKey
              - kms:GenerateDataKeyWithoutPlaintext
              - kms:ReEncryptFrom
              - kms:ReEncryptTo
            Resource: "*"
            Condition:
              StringLike: {"kms:ViaService": ec2.*.amazonaws.com}
          - Sid: LetEc2AttachEncryptedDisks
            Effect: Allow
            Action: kms:CreateGrant
            Resource: "*"
            Condition:
              StringLike: {"kms:ViaService": ec2.*.amazonaws.com}
              Bool: {"kms:GrantIsForAWSResource": "true"}
          - Sid: TagOnlyAtLaunch
            Effect: Allow
            Action: ec2:CreateTags
            Resource: !Sub arn:${AWS::Partition}:ec2:*:${AWS::AccountId}:*/*
            Condition:
              StringEquals: {"ec2:CreateAction": RunInstances}
          - Sid: TerminateOnlyOurs
            Effect: Allow
            Action: ec2:TerminateInstances
            Resource: !Sub arn:${AWS::Partition}:ec2:*:${AWS::AccountId}:instance/*
            Condition:
              StringEquals: {"aws:ResourceTag/spot-supervisor-deployment": !Ref Deployment}
          - Sid: GiveMachinesTheWorkerRole
            Effect: Allow
            Action: iam:PassRole
            Resource: !GetAtt WorkerRole.Arn
            Condition:
              StringEquals: {"iam:PassedToService": ec2.amazonaws.com}
          - Sid: GiveUntrustedHostsSessions
            Effect: Allow
            Action: sts:AssumeRole
            Resource: !Sub arn:${AWS::Partition}:iam::${AWS::AccountId}:role/spot-supervisor-${Deployment}-hosts
          - Sid: FirstSpotLaunchOfTheAccount
            Effect: Allow
            Action: iam:CreateServiceLinkedRole
            Resource: !Sub arn:${AWS::Partition}:iam::${AWS::AccountId}:role/aws-service-role/spot.amazonaws.com/*
            Condition:
              StringEquals: {"iam:AWSServiceName": spot.amazonaws.com}
          - Sid: ReadEvents
            Effect: Allow
            Action: [sqs:DeleteMessage, sqs:GetQueueUrl, sqs:ReceiveMessage]
            Resource: !Sub arn:${AWS::Partition}:sqs:*:${AWS::AccountId}:spot-supervisor-${Deployment}-events
  ControllerRole:
    Type: AWS::IAM::Role
    Condition: IsFirstRegion
    Properties:
      AssumeRolePolicyDocument:
        Version: "2012-10-17"
        Statement:
          - {Effect: Allow, Principal: {Service: ec2.amazonaws.com}, Action: "sts:AssumeRole"}
      ManagedPolicyArns: [!Ref ControllerPolicy]
  ControllerProfile:
    Type: AWS::IAM::InstanceProfile
    Condition: IsFirstRegion
    Properties:
      Roles: [!Ref ControllerRole]

  EventQueue:
    Type: AWS::SQS::Queue
    DeletionPolicy: Delete
    UpdateReplacePolicy: Delete
    Properties:
      QueueName: !Sub spot-supervisor-${Deployment}-events
      MessageRetentionPeriod: 3600
      SqsManagedSseEnabled: true
      RedrivePolicy: {deadLetterTargetArn: !GetAtt SetAsideQueue.Arn, maxReceiveCount: 5}
  SetAsideQueue:
    Type: AWS::SQS::Queue
    DeletionPolicy: Delete
    UpdateReplacePolicy: Delete
    Properties:
      QueueName: !Sub spot-supervisor-${Deployment}-set-aside
      MessageRetentionPeriod: 1209600
      SqsManagedSseEnabled: true
  EventRule:
    Type: AWS::Events::Rule
    Properties:
      EventPattern:
        source: [aws.ec2]
        detail-type:
          - EC2 Spot Instance Interruption Warning
          - EC2 Instance Rebalance Recommendation
          - EC2 Instance State-change Notification
      Targets: [{Id: queue, Arn: !GetAtt EventQueue.Arn}]
  EventQueuePolicy:
    Type: AWS::SQS::QueuePolicy
    Properties:
      Queues: [!Ref EventQueue]
      PolicyDocument:
        Version: "2012-10-17"
        Statement:
          - Effect: Allow
            Principal: {Service: events.amazonaws.com}
            Action: sqs:SendMessage
            Resource: !GetAtt EventQueue.Arn
            Condition: {ArnEquals: {"aws:SourceArn": !GetAtt EventRule.Arn}}

  # The nodes reach each other and the outside. Nothing else reaches them.
  Nodes:
    Type: AWS::EC2::SecurityGroup
    Properties:
      GroupDescription: spot-supervisor nodes
      VpcId: !Ref Vpc
      Tags: [{Key: spot-supervisor-deployment, Value: !Ref Deployment}]
  NodesReachEachOther:
    Type: AWS::EC2::SecurityGroupIngress
    Properties: {GroupId: !Ref Nodes, SourceSecurityGroupId: !Ref Nodes, IpProtocol: "-1"}
  # EFA's traffic is not IP, so it needs a rule of its own. Adding one makes CloudFormation remove
  # the rule for 0.0.0.0/0, so that is put back afterwards.
  NodesSendEfa:
    Type: AWS::EC2::SecurityGroupEgress
    Properties: {GroupId: !Ref Nodes, DestinationSecurityGroupId: !Ref Nodes, IpProtocol: "-1"}
  NodesReachOutside:
    Type: AWS::EC2::SecurityGroupEgress
    DependsOn: NodesSendEfa
    Properties: {GroupId: !Ref Nodes, CidrIp: 0.0.0.0/0, IpProtocol: "-1"}

  Vpc:
    Type: AWS::EC2::VPC
    Properties:
      CidrBlock: !Ref AddressRange
      EnableDnsHostnames: true
      Tags: [{Key: Name, Value: !Sub "spot-supervisor-${Deployment}"}]
  Gateway:
    Type: AWS::EC2::InternetGateway
  GatewayAttachment:
    Type: AWS::EC2::VPCGatewayAttachment
    Properties: {VpcId: !Ref Vpc, InternetGatewayId: !Ref Gateway}
  Routes:
    Type: AWS::EC2::RouteTable
    Properties: {VpcId: !Ref Vpc}
  RouteOut:
    Type: AWS::EC2::Route
    DependsOn: GatewayAttachment
    Properties: {RouteTableId: !Ref Routes, DestinationCidrBlock: 0.0.0.0/0, GatewayId: !Ref Gateway}
  RouteToS3:
    Type: AWS::EC2::VPCEndpoint
    Properties:
      VpcId: !Ref Vpc
      ServiceName: !Sub com.amazonaws.${AWS::Region}.s3
      RouteTableIds: [!Ref Routes]
  Subnet1:
    Type: AWS::EC2::Subnet
    Properties:
      VpcId: !Ref Vpc
      AvailabilityZone: !Select [0, !GetAZs ""]
      CidrBlock: !Select [0, !Cidr [!Ref AddressRange, 6, 12]]
      Tags: [{Key: spot-supervisor-deployment, Value: !Ref Deployment}]
  Subnet1Routes:
    Type: AWS::EC2::SubnetRouteTableAssociation
    Properties: {SubnetId: !Ref Subnet1, RouteTableId: !Ref Routes}
  Subnet2:
    Type: AWS::EC2::Subnet
    Properties:
      VpcId: !Ref Vpc
      AvailabilityZone: !Select [1, !GetAZs ""]
      CidrBlock: !Select [1, !Cidr [!Ref AddressRange, 6, 12]]
      Tags: [{Key: spot-supervisor-deployment, Value: !Ref Deployment}]
  Subnet2Routes:
    Type: AWS::EC2::SubnetRouteTableAssociation
    Properties: {SubnetId: !Ref Subnet2, RouteTableId: !Ref Routes}
  Subnet3:
    Type: AWS::EC2::Subnet
    Condition: HasZone3
    Properties:
      VpcId: !Ref Vpc
      AvailabilityZone: !Select [2, !GetAZs ""]
      CidrBlock: !Select [2, !Cidr [!Ref AddressRange, 6, 12]]
      Tags: [{Key: spot-supervisor-deployment, Value: !Ref Deployment}]
  Subnet3Routes:
    Type: AWS::EC2::SubnetRouteTableAssociation
    Condition: HasZone3
    Properties: {SubnetId: !Ref Subnet3, RouteTableId: !Ref Routes}
  Subnet4:
    Type: AWS::EC2::Subnet
    Condition: HasZone4
    Properties:
      VpcId: !Ref Vpc
      AvailabilityZone: !Select [3, !GetAZs ""]
      CidrBlock: !Select [3, !Cidr [!Ref AddressRange, 6, 12]]
      Tags: [{Key: spot-supervisor-deployment, Value: !Ref Deployment}]
  Subnet4Routes:
    Type: AWS::EC2::SubnetRouteTableAssociation
    Condition: HasZone4
    Properties: {SubnetId: !Ref Subnet4, RouteTableId: !Ref Routes}
  Subnet5:
    Type: AWS::EC2::Subnet
    Condition: HasZone5
    Properties:
      VpcId: !Ref Vpc
      AvailabilityZone: !Select [4, !GetAZs ""]
      CidrBlock: !Select [4, !Cidr [!Ref AddressRange, 6, 12]]
      Tags: [{Key: spot-supervisor-deployment, Value: !Ref Deployment}]
  Subnet5Routes:
    Type: AWS::EC2::SubnetRouteTableAssociation
    Condition: HasZone5
    Properties: {SubnetId: !Ref Subnet5, RouteTableId: !Ref Routes}
  Subnet6:
    Type: AWS::EC2::Subnet
    Condition: HasZone6
    Properties:
      VpcId: !Ref Vpc
      AvailabilityZone: !Select [5, !GetAZs ""]
      CidrBlock: !Select [5, !Cidr [!Ref AddressRange, 6, 12]]
      Tags: [{Key: spot-supervisor-deployment, Value: !Ref Deployment}]
  Subnet6Routes:
    Type: AWS::EC2::SubnetRouteTableAssociation
    Condition: HasZone6
    Properties: {SubnetId: !Ref Subnet6, RouteTableId: !Ref Routes}

  # Not the jobs' bucket, which any job can read. It outlives the stack, as it holds secrets_key.
  ControllerStore:
    Type: AWS::S3::Bucket
    Condition: HasControllerBucket
    DeletionPolicy: RetainExceptOnCreate
    UpdateReplacePolicy: Retain
    Properties:
      BucketName: !Ref ControllerBucket
      VersioningConfiguration: {Status: Enabled}
      PublicAccessBlockConfiguration:
        BlockPublicAcls: true
        BlockPublicPolicy: true
        IgnorePublicAcls: true
        RestrictPublicBuckets: true
  ControllerStorePolicy:
    Type: AWS::S3::BucketPolicy
    Condition: HasControllerBucket
    Properties:
      Bucket: !Ref ControllerStore
      PolicyDocument:
        Version: "2012-10-17"
        Statement:
          - Effect: Deny
            Principal: "*"
            Action: s3:*
            Resource: [!GetAtt ControllerStore.Arn, !Sub "${ControllerStore.Arn}/*"]
            Condition: {Bool: {"aws:SecureTransport": "false"}}
          - Sid: WhateverJobPolicyArnAllows
            Effect: Deny
            Principal: "*"
            Action: s3:*
            Resource: [!GetAtt ControllerStore.Arn, !Sub "${ControllerStore.Arn}/*"]
            Condition: {ArnEquals: {"aws:PrincipalArn": !GetAtt WorkerRole.Arn}}
  ControllerMachinePolicy:
    Type: AWS::IAM::RolePolicy
    Condition: HasController
    Properties:
      RoleName: !Ref ControllerRole
      PolicyName: machine
      PolicyDocument:
        Version: "2012-10-17"
        Statement:
          # Without ListBucket, S3 answers 403 for an object that is only missing.
          - Effect: Allow
            Action: [s3:ListBucket, s3:GetObject]
            Resource: [!GetAtt ControllerStore.Arn, !Sub "${ControllerStore.Arn}/*"]
          - Effect: Allow
            Action: s3:PutObject
            Resource:
              - !Sub ${ControllerStore.Arn}/secrets_key
              - !Sub ${ControllerStore.Arn}/status
              - !Sub ${ControllerStore.Arn}/token
          - Sid: SessionManager
            Effect: Allow
            Action:
              - ssm:UpdateInstanceInformation
              - ssmmessages:CreateControlChannel
              - ssmmessages:CreateDataChannel
              - ssmmessages:OpenControlChannel
              - ssmmessages:OpenDataChannel
            Resource: "*"
  # Closed, but for the gateway. Neither this nor the machine has the deployment's tag, which marks
  # the nodes.
  ControllerGroup:
    Type: AWS::EC2::SecurityGroup
    Condition: HasController
    Properties: {GroupDescription: spot-supervisor controller, VpcId: !Ref Vpc}
  # To all, because machines dial from public addresses that nobody knows beforehand.
  GatewayPort:
    Type: AWS::EC2::SecurityGroupIngress
    Condition: HasGateway
    Properties: {GroupId: !Ref ControllerGroup, IpProtocol: tcp, FromPort: 8471, ToPort: 8471, CidrIp: 0.0.0.0/0}
  GatewayAddress:
    Type: AWS::EC2::EIP
    Condition: HasGateway
    DependsOn: GatewayAttachment
    Properties: {Domain: vpc}
  GatewayAddressOnController:
    Type: AWS::EC2::EIPAssociation
    Condition: HasGateway
    Properties: {AllocationId: !GetAtt GatewayAddress.AllocationId, InstanceId: !Ref Controller}
  Controller:
    Type: AWS::EC2::Instance
    Condition: HasController
    DependsOn: [ControllerMachinePolicy, ControllerStorePolicy, RouteOut, Subnet1Routes]
    Properties:
      ImageId: "{{resolve:ssm:/aws/service/canonical/ubuntu/server/24.04/stable/current/amd64/hvm/ebs-gp3/ami-id}}"
      InstanceType: !Ref ControllerType
      IamInstanceProfile: !Ref ControllerProfile
      BlockDeviceMappings:
        - {DeviceName: /dev/sda1, Ebs: {VolumeType: gp3, VolumeSize: 50, Encrypted: true}}
      NetworkInterfaces:
        - DeviceIndex: "0"
          SubnetId: !Ref Subnet1
          GroupSet: [!Ref ControllerGroup]
          AssociatePublicIpAddress: true
      Tags: [{Key: Name, Value: !Sub "spot-supervisor-${Deployment}-controller"}]
      UserData:
        Fn::Base64: !Sub
          - |
            #cloud-boothook
            #!/bin/bash
            # The controller's user data, run at every boot. It holds no secret. The templates fill in the
            # three names in braces, so no other may have braces. deploy/aws/template.yaml holds a copy.
            set -e
            work=$SPOT_ROOT/var/lib/spot-supervisor-update
            mkdir -p "$work" && chmod 700 "$work" && cd "$work"
            echo '${bucket}' >bucket
            echo '${environment}' >environment
            cat >config.yaml <<'END'
            ${config}
            END
            cat >run.sh <<'END'
            set -ea
            . ./environment
            if [ ! -e tools/ready ]; then
              apt-get -q update
              DEBIAN_FRONTEND=noninteractive apt-get -qy install python3-venv redis-server
              systemctl disable --now redis-server # the daemon runs one of its own
              python3 -m venv --clear tools
              tools/bin/python -m pip install -q --only-binary :all: 'obstore>=0.12' 'pyyaml>=6'
              touch tools/ready
            fi
            tools/bin/python - "$(cat bucket)" >release.tar <<'FETCH'
            import sys, obstore.store
            try:
                sys.stdout.buffer.writelines(obstore.store.from_url(sys.argv[1]).get("release.tar"))
            except FileNotFoundError:
                sys.exit("waiting for release.tar in " + sys.argv[1])
            FETCH
            tar -xOf release.tar deploy/controller/update.py >update.py
            exec tools/bin/python update.py
            END
            cat >"$SPOT_ROOT/etc/systemd/system/spot-supervisor-update.service" <<END
            [Unit]
            Description=Installs what the controller's bucket holds
            After=network-online.target cloud-final.service
            [Service]
            WorkingDirectory=$work
            ExecStart=/bin/bash run.sh
            Restart=always
            RestartSec=60
            StandardOutput=journal+console
            END
            systemctl start --no-block spot-supervisor-update.service
          - bucket: !Sub s3://${ControllerStore}
            environment: !Sub AWS_REGION=${AWS::Region}
            config: !Sub
              - |-
                name: ${Deployment}
                bucket: s3://${Bucket}
                bucket_options: {region: ${AWS::Region}}
                providers:
                  aws:
                    regions: [${AWS::Region}]
                    event_queue: ${EventQueue.QueueName}
                ${gateway}
              - gateway: !If [HasGateway, !Sub 'gateway: {address: "${GatewayAddress}:8471"}', ""]

Outputs:
  Configuration:
    Condition: IsFirstRegion
    Description: The daemon's config.yaml.
    Value: !Sub |
      name: ${Deployment}
      bucket: s3://${Bucket}
      bucket_options: {region: ${AWS::Region}}
      providers:
        aws:
          regions: [${AWS::Region}]
          event_queue: ${EventQueue.QueueName}
  ControllerPolicyArn:
    Condition: IsFirstRegion
    Description: Attach this to whoever runs the daemon outside EC2.
    Value: !Ref ControllerPolicy
  UntrustedHostRoleArn:
    Condition: HasUntrustedHosts
    Description: For untrusted_hosts.role_arn in config.yaml.
    Value: !GetAtt UntrustedHostRole.Arn
  ControllerInstanceProfile:
    Condition: IsFirstRegion
    Description: Give this to the instance that runs the daemon in EC2.
    Value: !Ref ControllerProfile
  Controller:
    Condition: HasController
    Description: The machine that runs the daemon, for `aws ssm start-session --target`.
    Value: !Ref Controller
