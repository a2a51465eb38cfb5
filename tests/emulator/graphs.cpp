// The double's entry points for capturing streams into graphs, and for launching those.

#include <utility>

#include "calls.h"

using namespace emulator;

namespace {

CUstreamCaptureStatus capture_status(CUstream stream) {
    if (!stream->capture) return CU_STREAM_CAPTURE_STATUS_NONE;
    return *stream->capture->invalid ? CU_STREAM_CAPTURE_STATUS_INVALIDATED
                                     : CU_STREAM_CAPTURE_STATUS_ACTIVE;
}

// A graph's nodes form one chain, so a node's handle is its place in that.
CUgraphNode last_node(CUgraph graph) { return reinterpret_cast<CUgraphNode>(graph->nodes.size()); }

}  // namespace

#pragma GCC visibility push(default)
extern "C" {

CUresult cuStreamIsCapturing(CUstream stream, CUstreamCaptureStatus* status) {
    CALL_ON(stream);
    ANSWER(status, capture_status(stream));
}

CUresult cuStreamBeginCapture_v2(CUstream stream, CUstreamCaptureMode mode) {
    REQUIRE(stream, STREAM_CAPTURE_UNSUPPORTED);
    CALL_ON(stream);
    REQUIRE(!stream->capture, ILLEGAL_STATE);
    stream->capture.reset(new CUgraph_st{{}, {}, mode, &caller});
    return CUDA_SUCCESS;
}

CUresult cuStreamGetCaptureInfo_v2(CUstream stream, CUstreamCaptureStatus* status, cuuint64_t* id,
                                   CUgraph* graph, const CUgraphNode** nodes, size_t* count) {
    CALL_ON(stream);
    REQUIRE(graph && !id && nodes && count, INVALID_VALUE);
    *status = capture_status(stream);
    if (*status != CU_STREAM_CAPTURE_STATUS_ACTIVE) return CUDA_SUCCESS;
    static thread_local CUgraphNode last;
    *graph = stream->capture.get();
    last = last_node(*graph);
    *nodes = &last;
    ANSWER(count, last ? 1 : 0);
}

CUresult cuGraphAddEventRecordNode(CUgraphNode* node, CUgraph graph, const CUgraphNode* after,
                                   size_t count, CUevent event) {
    CALL(true);
    REQUIRE(event->device == current(), INVALID_HANDLE);
    REQUIRE(count == 1 && *after == last_node(graph), INVALID_VALUE);
    graph->nodes.push_back([event](CUstream on) { record(event, on); });
    graph->has_loose_node = true;
    ANSWER(node, last_node(graph));
}

CUresult cuStreamUpdateCaptureDependencies(CUstream stream, CUgraphNode* nodes, size_t count,
                                           unsigned flags) {
    CALL_ON(stream);
    REQUIRE(stream->capture, ILLEGAL_STATE);
    REQUIRE(flags == CU_STREAM_SET_CAPTURE_DEPENDENCIES, INVALID_VALUE);
    REQUIRE(count == 1 && *nodes == last_node(stream->capture.get()), INVALID_VALUE);
    stream->capture->has_loose_node = false;
    return CUDA_SUCCESS;
}

// Only one reference to each object is emulated.
CUresult cuUserObjectCreate(CUuserObject* object, void* data, CUhostFn destroy, unsigned count,
                            unsigned flags) {
    CALL(false);
    REQUIRE(count == 1 && flags == CU_USER_OBJECT_NO_DESTRUCTOR_SYNC, INVALID_VALUE);
    ANSWER(object, new CUuserObject_st{std::shared_ptr<void>(data, destroy)});
}

CUresult cuUserObjectRelease(CUuserObject object, unsigned count) {
    CALL(false);
    REQUIRE(count == 1, INVALID_VALUE);
    return delete object, CUDA_SUCCESS;
}

CUresult cuGraphRetainUserObject(CUgraph graph, CUuserObject object, unsigned count,
                                 unsigned flags) {
    CALL(false);
    REQUIRE(graph && count == 1 && flags == 0, INVALID_VALUE);
    graph->objects.push_back(object->held);
    return CUDA_SUCCESS;
}

CUresult cuStreamEndCapture(CUstream stream, CUgraph* graph) {
    CALL_ON(stream);
    auto capture = std::move(stream->capture);
    REQUIRE(capture, ILLEGAL_STATE);
    REQUIRE(!*std::exchange(capture->invalid, nullptr), STREAM_CAPTURE_INVALIDATED);
    REQUIRE(!capture->has_loose_node, STREAM_CAPTURE_UNJOINED);
    ANSWER(graph, capture.release());
}

CUresult cuGraphInstantiateWithFlags(CUgraphExec* executable, CUgraph graph, unsigned long long) {
    CALL(true);
    ANSWER(executable, new CUgraphExec_st{*graph});
}

CUresult cuGraphLaunch(CUgraphExec executable, CUstream stream) {
    CALL_ON(stream);
    for (const auto& node : executable->nodes) node(stream);
    stream->push({[objects = executable->objects] {}});
    return CUDA_SUCCESS;
}

CUresult cuGraphDestroy(CUgraph graph) { return delete graph, CUDA_SUCCESS; }
CUresult cuGraphExecDestroy(CUgraphExec executable) { return delete executable, CUDA_SUCCESS; }

}  // extern "C"
#pragma GCC visibility pop
