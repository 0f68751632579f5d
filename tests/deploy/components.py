"""The calls that moto lacks, answered after botocore has checked each request against the service model."""

import datetime
import json

from botocore.awsrequest import AWSResponse
from botocore.validate import validate_parameters
from moto.core import DEFAULT_ACCOUNT_ID
from moto.sagemaker.models import sagemaker_backends

ARN = f"arn:aws:sagemaker:us-east-1:{DEFAULT_ACCOUNT_ID}"


class Refused(Exception):
    pass


class Components:
    """Inference components, UpdateEndpoint and their scalable targets. Every change takes two looks."""

    def __init__(self):
        self.components, self.tags, self.targets, self.policies = {}, {}, {}, {}
        self.pending = {}
        self.failure = None
        self.calls = []

    def answer(self, model, params, **_):
        request = json.loads(params["body"])
        self.calls.append((model.name, request))
        method = getattr(self, model.name, None)
        try:
            reply = method(**request) if method else None
        except Refused as refusal:
            error = {"Error": {"Code": "ValidationException", "Message": str(refusal)}}
            return AWSResponse("", 400, {}, None), error
        if reply is None:
            return None
        if model.output_shape:
            validate_parameters(reply, model.output_shape)
        return AWSResponse("", 200, {}, None), reply

    def changes(self):
        return [name for name, _ in self.calls if not name.startswith(("Describe", "List"))]

    def request(self, operation):
        return [request for name, request in self.calls if name == operation][-1]

    def CreateInferenceComponent(self, InferenceComponentName, EndpointName, Specification, **rest):
        name, now = InferenceComponentName, datetime.datetime.now()
        if name in self.components:
            raise Refused(f"Cannot create already existing inference component {name}.")
        self.components[name] = {
            "InferenceComponentName": name,
            "InferenceComponentArn": f"{ARN}:inference-component/{name}",
            "EndpointName": EndpointName,
            "EndpointArn": f"{ARN}:endpoint/{EndpointName}",
            "VariantName": "AllTraffic",
            "CreationTime": now,
            "LastModifiedTime": now,
            "Specification": Specification,
            "RuntimeConfig": {"DesiredCopyCount": rest.get("RuntimeConfig", {}).get("CopyCount", 1)},
        }
        self.tags[f"{ARN}:inference-component/{name}"] = rest.get("Tags", [])
        failed = {"InferenceComponentStatus": "Failed", "FailureReason": self.failure}
        return self._begin(name, "Creating", failed if self.failure else {})

    def UpdateInferenceComponent(self, InferenceComponentName, Specification, **_):
        merged = self._idle(InferenceComponentName)["Specification"] | Specification
        outcome = {"FailureReason": self.failure} if self.failure else {"Specification": merged}
        return self._begin(InferenceComponentName, "Updating", outcome)

    def UpdateInferenceComponentRuntimeConfig(self, InferenceComponentName, DesiredRuntimeConfig):
        self._idle(InferenceComponentName)
        outcome = {"RuntimeConfig": {"DesiredCopyCount": DesiredRuntimeConfig["CopyCount"]}}
        return self._begin(InferenceComponentName, "Updating", outcome)

    def DeleteInferenceComponent(self, InferenceComponentName):
        self._idle(InferenceComponentName)
        bases = [
            found["Specification"].get("BaseInferenceComponentName") for found in self.components.values()
        ]
        if InferenceComponentName in bases:
            raise Refused(f"{InferenceComponentName} is a base inference component.")
        self._begin(InferenceComponentName, "Deleting", None)
        return {}

    def DescribeInferenceComponent(self, InferenceComponentName):
        name = InferenceComponentName
        if name in self.pending:
            looks, outcome = self.pending.pop(name)
            if looks:
                self.pending[name] = (looks - 1, outcome)
            elif outcome is None:
                del self.components[name]
            else:
                self.components[name] |= {"InferenceComponentStatus": "InService"} | outcome
        if name not in self.components:
            raise Refused(f'Could not find inference component "{name}".')
        return self.components[name]

    def ListInferenceComponents(self, EndpointNameEquals):
        details = ("Specification", "RuntimeConfig", "FailureReason")
        hosted = [found for found in self.components.values() if found["EndpointName"] == EndpointNameEquals]
        return {
            "InferenceComponents": [{k: v for k, v in found.items() if k not in details} for found in hosted]
        }

    def ListTags(self, ResourceArn):
        return {"Tags": self.tags[ResourceArn]} if ResourceArn in self.tags else None

    def UpdateEndpoint(self, EndpointName, EndpointConfigName):
        endpoint = self.moto_endpoint(EndpointName)
        endpoint.endpoint_config_name = EndpointConfigName
        return {"EndpointArn": endpoint.arn}

    def DeleteEndpoint(self, EndpointName):
        if self.ListInferenceComponents(EndpointName)["InferenceComponents"]:
            raise Refused("The endpoint still has inference components.")

    def RegisterScalableTarget(self, ResourceId, **rest):
        self.targets[ResourceId] = {"ResourceId": ResourceId, **rest}
        return {}

    def PutScalingPolicy(self, ResourceId, **rest):
        if ResourceId not in self.targets:
            raise Refused("No scalable target registered.")
        self.policies[ResourceId] = rest["TargetTrackingScalingPolicyConfiguration"]
        return {"PolicyARN": "arn"}

    def DescribeScalableTargets(self, ResourceIds, **_):
        extra = {"RoleARN": "arn", "CreationTime": datetime.datetime.now()}
        return {"ScalableTargets": [self.targets[key] | extra for key in ResourceIds if key in self.targets]}

    def DeregisterScalableTarget(self, ResourceId, **_):
        del self.targets[ResourceId], self.policies[ResourceId]
        return {}

    def moto_endpoint(self, name):
        return sagemaker_backends[DEFAULT_ACCOUNT_ID]["us-east-1"].endpoints[name]

    def _idle(self, name):
        if name in self.pending:
            raise Refused(f"Cannot change {name} while another change is in progress.")
        return self.components[name]

    def _begin(self, name, status, outcome):
        self.components[name]["InferenceComponentStatus"] = status
        self.pending[name] = (2, outcome)
        return {"InferenceComponentArn": self.components[name]["InferenceComponentArn"]}
