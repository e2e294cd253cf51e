// cuDNN's recurrent networks. torch asks where each matrix and bias lies in one flat buffer, and checks the answer.
#include <cudnn.h>
#include <dlfcn.h>

namespace {

struct Network {
    int gates, directions, biases, element_bytes;
    int input_size, hidden_size, projection_size, layers;
    cudnnDataType_t type;

    // A pseudo-layer is one direction of one layer. Its parts are each gate's input matrix, each gate's state matrix,
    // and then the projection, if there is one.
    int parts() const { return 2 * gates + (projection_size != hidden_size); }

    int rows(int part) const { return part < 2 * gates ? hidden_size : projection_size; }

    int columns(int pseudo_layer, int part) const {
        if (part >= 2 * gates) return hidden_size;
        if (part >= gates) return projection_size;
        return pseudo_layer < directions ? input_size : directions * projection_size;
    }

    // All matrices come first, and then all biases.
    size_t matrix_offset(int pseudo_layer, int part) const {
        size_t elements = 0;
        for (int before = 0; before < pseudo_layer * parts() + part; before++)
            elements += size_t(rows(before % parts())) * columns(before / parts(), before % parts());
        return elements * element_bytes;
    }

    size_t bias_offset(int pseudo_layer, int part) const {
        const size_t elements = size_t(biases) * (pseudo_layer * 2 * gates + part) * hidden_size;
        return matrix_offset(layers * directions, 0) + elements * element_bytes;
    }
};

Network& network_of(cudnnRNNDescriptor_t descriptor) { return *reinterpret_cast<Network*>(descriptor); }

// Tensor descriptors need no device, so these are the real cuDNN's, which torch loads after this library.
cudnnStatus_t describe(cudnnTensorDescriptor_t tensor, cudnnDataType_t type, int rows, int columns) {
    const int sizes[] = {1, rows, columns}, strides[] = {rows * columns, columns, 1};
    static void* const set = dlsym(dlopen("libcudnn.so.9", RTLD_LAZY), "cudnnSetTensorNdDescriptor");
    return reinterpret_cast<decltype(&cudnnSetTensorNdDescriptor)>(set)(tensor, type, 3, sizes, strides);
}

}  // namespace

extern "C" {

cudnnStatus_t cudnnCreateRNNDescriptor(cudnnRNNDescriptor_t* descriptor) {
    *descriptor = reinterpret_cast<cudnnRNNDescriptor_t>(new Network);
    return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnDestroyRNNDescriptor(cudnnRNNDescriptor_t descriptor) {
    delete &network_of(descriptor);
    return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnSetRNNDescriptor_v8(cudnnRNNDescriptor_t descriptor, cudnnRNNAlgo_t, cudnnRNNMode_t cell,
                                       cudnnRNNBiasMode_t bias, cudnnDirectionMode_t direction, cudnnRNNInputMode_t,
                                       cudnnDataType_t type, cudnnDataType_t, cudnnMathType_t, int32_t input_size,
                                       int32_t hidden_size, int32_t projection_size, int32_t layers,
                                       cudnnDropoutDescriptor_t, uint32_t) {
    Network& network = network_of(descriptor);
    network.gates = cell == CUDNN_LSTM ? 4 : cell == CUDNN_GRU ? 3 : 1;
    network.directions = direction == CUDNN_BIDIRECTIONAL ? 2 : 1;
    network.biases = bias != CUDNN_RNN_NO_BIAS;
    network.element_bytes = type == CUDNN_DATA_DOUBLE ? 8 : type == CUDNN_DATA_FLOAT ? 4 : 2;
    network.input_size = input_size, network.hidden_size = hidden_size, network.layers = layers;
    network.projection_size = projection_size ? projection_size : hidden_size;
    network.type = type;
    return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnGetRNNWeightSpaceSize(cudnnHandle_t, cudnnRNNDescriptor_t descriptor, size_t* size) {
    const Network& network = network_of(descriptor);
    *size = network.bias_offset(network.layers * network.directions, 0);
    return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnGetRNNWeightParams(cudnnHandle_t, cudnnRNNDescriptor_t descriptor, int32_t pseudo_layer, size_t,
                                      const void* weights, int32_t part, cudnnTensorDescriptor_t matrix,
                                      void** matrix_address, cudnnTensorDescriptor_t bias, void** bias_address) {
    const Network& network = network_of(descriptor);
    char* start = static_cast<char*>(const_cast<void*>(weights));
    if (matrix_address) *matrix_address = start + network.matrix_offset(pseudo_layer, part);
    if (bias_address) *bias_address = start + network.bias_offset(pseudo_layer, part);
    if (matrix) describe(matrix, network.type, network.rows(part), network.columns(pseudo_layer, part));
    if (bias) describe(bias, network.type, network.hidden_size, 1);
    return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnGetRNNTempSpaceSizes(cudnnHandle_t, cudnnRNNDescriptor_t, cudnnForwardMode_t,
                                        cudnnRNNDataDescriptor_t, size_t* workspace, size_t* reserve) {
    if (workspace) *workspace = 0;
    if (reserve) *reserve = 0;
    return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnDropoutGetStatesSize(cudnnHandle_t, size_t* size) {
    *size = 512;
    return CUDNN_STATUS_SUCCESS;
}
}
